"""Finding and reading a model's files."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from tests.support.tiny_models import edit_json, greedy, save_model
from tokenplane import InvalidInputError, OutOfMemoryError, Purpose, UnsupportedError, hookimpl
from tokenplane_engine import SamplingParams
from tokenplane_engine.checkpoints.safetensors_reader import read_tensors

FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
HELLO = [{"role": "user", "content": "héllo"}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_result(open_llm, editable, encoding):
    for path in (editable / name for name in FILES):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        path.write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    assert open_llm(editable).chat(HELLO, greedy(4)) == open_llm().chat(HELLO, greedy(4))


def test_integers_written_with_a_point_give_the_same_result(open_llm, editable):
    edit_json(editable / "generation_config.json", do_sample=True, top_k=5, max_new_tokens=6, eos_token_id=[3, 257])
    expected = open_llm(editable).generate("hi", SamplingParams(seed=1))
    for path in (editable / "config.json", editable / "generation_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))
    assert open_llm(editable).generate("hi", SamplingParams(seed=1)) == expected


@pytest.mark.parametrize("name", [*FILES, "model.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_truncated_file_is_named(open_llm, editable, name, kept):
    data = (editable / name).read_bytes()
    (editable / name).write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(InvalidInputError, match=name):
        open_llm(editable)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_file_is_named(open_llm, editable, name):
    (editable / name).unlink()
    with pytest.raises(InvalidInputError, match=name):
        open_llm(editable)


@pytest.mark.parametrize(("name", "kind"), [("pytorch_model.bin", "pickled"), ("model.onnx", "ONNX")])
def test_other_weight_formats_are_refused_by_name(open_llm, editable, name, kind):
    (editable / "model.safetensors").rename(editable / name)
    for model in (editable, editable / name):
        with pytest.raises(UnsupportedError, match=kind):
            open_llm(model)


def test_integer_tensors_are_refused(open_llm, editable):
    tensors = load_file(editable / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.int8)
    save_file(tensors, editable / "model.safetensors")
    with pytest.raises(UnsupportedError, match=r"lm_head.weight .* I8"):
        open_llm(editable)


def test_an_index_cannot_name_a_file_outside_its_folder(open_llm, tmp_path):
    folder = save_model(tmp_path / "model", shard="100KB")
    edit_json(folder / "model.safetensors.index.json", weight_map={"lm_head.weight": "../model.safetensors"})
    with pytest.raises(InvalidInputError, match="not a safetensors file beside it"):
        open_llm(folder)


def test_a_folder_that_does_not_exist_is_named(open_llm, tmp_path):
    with pytest.raises(InvalidInputError, match="no model folder"):
        open_llm(str(tmp_path / "absent"))


def test_a_model_with_no_tokenizer_runs_token_ids(open_llm, editable):
    (editable / "tokenizer.json").unlink()
    text, ids = open_llm(editable).generate(["hello", [1, 2]], greedy(3), return_errors=True)
    assert "tokenizer.json" in str(text)
    assert ids.outputs[0].token_ids == open_llm().generate([1, 2], greedy(3))[0].outputs[0].token_ids


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("change", ["truncated", "saved again"])
def test_weights_that_change_while_they_load_are_named(open_llm, editable, change, quantization):
    path = editable / "model.safetensors"

    class Meddler:
        @hookimpl
        def buffer_allocated(self, buffer):
            if change == "truncated":
                os.truncate(path, 5000)
            else:
                os.replace(shutil.copy(path, editable / "new"), path)

    with pytest.raises(InvalidInputError, match=r"model\.safetensors was truncated or changed"):
        open_llm(editable, quantization=quantization, extensions=[Meddler()])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_no_weights_are_ever_mapped_so_truncating_them_later_changes_nothing(open_llm, editable, backend):
    mappings = []

    class Watcher:
        @hookimpl(tryfirst=True)
        def write(self, buffer):
            if buffer.spec.purpose is Purpose.WEIGHT:
                mappings.append(Path("/proc/self/maps").read_text())

    llm = open_llm(editable, backend=backend, extensions=[Watcher()])
    os.truncate(editable / "model.safetensors", 0)
    assert mappings
    assert not any(str(editable) in text for text in mappings)
    assert llm.generate("hi", greedy(4)) == open_llm(backend=backend).generate("hi", greedy(4))


@pytest.mark.parametrize(
    "entry",
    [{"data_offsets": [4, 12]}, {"data_offsets": [0, 4]}, {"shape": [3]}, {"shape": [-2, -1]}, {"dtype": 5}],
    ids=str,
)
def test_a_header_that_the_safetensors_library_refuses_is_refused(tmp_path, entry):
    header = json.dumps({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | entry}).encode()
    (path := tmp_path / "x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(SafetensorError):
        load_file(path)
    with pytest.raises(InvalidInputError, match="damaged"):
        read_tensors(path)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("memory", "named"), [(100_000, "weights need"), (2_000_000, "KV cache")])
def test_too_little_memory_is_an_error(open_llm, backend, memory, named):
    with pytest.raises(OutOfMemoryError, match=named):
        open_llm(backend=backend, backend_options={"memory_bytes": memory})


def test_an_adapter_beside_a_whole_model_is_refused_since_transformers_would_apply_it(open_llm, editable):
    (editable / "adapter_config.json").write_text("{}")
    with pytest.raises(UnsupportedError, match=r"adapter_config\.json beside a whole model"):
        open_llm(editable)


@pytest.mark.parametrize(
    ("key", "value"), [("shape", [-1]), ("shape", [True]), ("shape", [2**63]), ("data_offsets", [0]), ("dtype", 4)]
)
def test_a_malformed_header_entry_is_named_with_its_file_key_and_value(tmp_path, key, value):
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | {key: value}}).encode()
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(InvalidInputError) as refusal:
        read_tensors(path)
    for part in (str(path), "the entry of w", f"{key!r}: {value!r}", f"$.{key}"):
        assert part in str(refusal.value)
