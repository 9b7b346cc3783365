"""GGUF files: the reader alone, and the whole way to a reply."""

import copy
import struct

import gguf
import numpy as np
import pytest

from tests.fuzz.mutations import fuzz, mutate_bytes, mutate_value
from tests.support.tiny_gguf import METADATA, save_gguf, write_gguf
from tokenplane_engine import LLM, SamplingParams
from tokenplane_engine.checkpoints.gguf import read_gguf
from tokenplane_engine.checkpoints.gguf.header import read_header

NUMBERS = [0, 1, 2, 8, 9, 12, 31, 255, 4096, 2**22, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
KEYS = [
    "general.alignment", "general.type", "general.sampling.temp", "general.sampling.top_k", "split.count",
    "llama.vocab_size", "llama.expert_count", "llama.expert_used_count", "llama.attention.key_length",
    "llama.attention.value_length", "llama.attention.sliding_window", "llama.rope.dimension_count",
    "llama.rope.scaling.type", "llama.rope.scaling.factor", "tokenizer.ggml.scores", "tokenizer.ggml.eot_token_id",
    "tokenizer.ggml.padding_token_id", "tokenizer.ggml.add_eos_token", "tokenizer.chat_template.tool_use",
]  # fmt: skip


def talk(path):
    with LLM(path, backend="cpu", threads=1) as llm:
        llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=2))


def read_all(path):
    for weight in read_gguf(path).tensors.values():
        weight.load()


def header_damage(path):
    """Faults in the bytes of a header: mostly a count, a type or an offset that becomes a telling number."""
    size = read_header(path).data_start

    def mutate(rng, data, _):
        if rng.random() < 0.3:
            return mutate_bytes(rng, data, size)
        # The vocabulary is most of a header, and the keys and the tensors' entries are at its ends.
        at = rng.choice([rng.randrange(min(500, size)), rng.randrange(size), size - 1 - rng.randrange(min(1200, size))])
        number = struct.pack("<Q", rng.choice(NUMBERS))[: rng.choice([1, 4, 8])]
        return data[:at] + number + data[at + len(number) :], f"bytes from {at} are {number!r}"

    return mutate


def content_damage(path):
    """Faults in a file that is well formed: a key has another value, or a tensor another name, shape or type."""
    sound = {one.name: (one.data.copy(), one.tensor_type) for one in gguf.GGUFReader(path).tensors}

    def mutate(rng, data, more_keys):
        metadata, tensors = copy.deepcopy(METADATA), dict(sound)
        what = mutate_value(rng, metadata, more_keys) if rng.random() < 0.7 else mutate_tensor(rng, tensors)
        try:
            return write_gguf(path.with_name("next.gguf"), metadata, tensors).read_bytes(), what
        except (ValueError, TypeError, OverflowError, struct.error):  # The format cannot hold that value.
            return mutate(rng, data, more_keys)

    return mutate


def mutate_tensor(rng, tensors):
    name = rng.choice(list(tensors))
    rows, tensor_type = tensors.pop(name)
    fault = rng.choice(["is removed", "is renamed", "is reshaped", "is another tensor", "is noise"])
    if fault == "is renamed":
        tensors[rng.choice(["other", "blk.9.attn_q.weight", "rope_freqs.weight", "output.bias"])] = rows, tensor_type
    elif fault == "is reshaped":
        tensors[name] = rng.choice([rows[None], rows.reshape(-1), rows[:1], rows.repeat(2, 0)]), tensor_type
    elif fault == "is another tensor":
        tensors[name] = rng.choice(list(tensors.values()))
    elif fault == "is noise":
        tensors[name] = np.frombuffer(rng.randbytes(rows.nbytes), rows.dtype).reshape(rows.shape), tensor_type
    return f"{name} {fault}"


@pytest.fixture
def model(tmp_path):
    return save_gguf(tmp_path / "model.gguf", tmp_path / "twin")


def test_a_header_through_the_reader(model, count):
    assert len(fuzz(model, lambda: read_all(model), 2 * count, mutate=header_damage(model))) == 2


def test_the_header_of_a_later_part(count, tmp_path):
    first = save_gguf(tmp_path / "model.gguf", tmp_path / "twin", split_max_tensors=19)
    part = first.with_name("model-00002-of-00002.gguf")
    assert fuzz(part, lambda: read_all(first), count, mutate=header_damage(part))["refused"]


def test_a_header_up_to_a_reply(model, count):
    assert fuzz(model, lambda: talk(model), count // 2, mutate=header_damage(model))["refused"]


def test_the_metadata_and_the_tensors_up_to_a_reply(model, count):
    assert len(fuzz(model, lambda: talk(model), count // 2, more_keys=KEYS, mutate=content_damage(model))) == 2
