"""Small vocabularies as GGUF metadata, and what the engine's readers make of such metadata."""

import json
import random

import numpy as np
from tokenizers import pre_tokenizers

from tokenplane_engine.checkpoints.generation_config import read_generation_config
from tokenplane_engine.decoding.grammar import Grammars
from tokenplane_engine.models.loading import open_tokenizer
from tokenplane_engine.params import SamplingParams
from tokenplane_engine.text.chat import ChatTemplate
from tokenplane_engine.text.detokenizer import Detokenizer
from tokenplane_engine.text.gguf_files import text_files_from_gguf
from tokenplane_engine.text.prompts import PromptEncoder

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
_FRAGMENTS = [
    *"aeZS07 \n\r\t/'.,!?$+<=>^~|`_\\\"()[]{}-#",
    *["  ", "    ", " " * 19, "\n\n", "\n" * 9, "\r\n", "\u00a0", "\u2003", "\u3000", "\u200d", "\u2581"],
    *["the", " the", " Hello", "HTTP", "camelCase", "'s", "'T", "'re", "'LL", "'Ve", "'d", "'m", "12", "345", "67890"],
    *["\u00e9", "\u00c9", "e\u0301", "\u00df", "\u01c5", "\u02b0", "\u041c\u0438\u0440", "\u10d0", "\u0928\u093f"],
    *["\u4e2d\u6587", "\u3072\u30ab", "\ud55c", "\u0e01\u0e34", "\u0645\u0631", "\u0663", "\u00bd", "\uff11"],
    *["\u3002", "\uff01", "\u201c", "\u2026", "\u20ac", "\U0001f999", "\U0001d400", "\ue123"],
]


def random_texts(count, extra=()):
    """Seeded mixes of the scripts, digits, spaces and marks on which the ways of splitting text differ."""
    rng = random.Random(0)
    return ["".join(rng.choices([*_FRAGMENTS, *extra], k=rng.randint(1, 14))) for _ in range(count)]


def _metadata(types, **keys):
    keys = {"tokens": list(types), "token_type": list(types.values()), **keys}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}


def byte_level(more=None, merges=("a b", "ab c"), **keys):
    """The 256 bytes, the results of `merges`, and the tokens of `more` with their types. None leaves a key out."""
    types = dict.fromkeys([*ALPHABET, *(merge.replace(" ", "") for merge in merges)], NORMAL) | (more or {})
    return _metadata(types, **{"model": "gpt2", "pre": "gpt-2", "merges": list(merges), **keys})


def sentencepiece(pieces, more=None, **keys):
    """Llama 2's three special tokens and 256 bytes, `pieces` with their scores, and `more` with their types."""
    types = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL} | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    types |= dict.fromkeys(pieces, NORMAL) | (more or {})
    scores = [float(pieces.get(token, 0)) for token in types]
    return _metadata(types, **{"model": "llama", "scores": scores, **keys})


class Opened:
    """The tokenizer, template and generation configuration of a folder that is written from `metadata`."""

    def __init__(self, metadata, folder, family="llama"):
        folder.mkdir(exist_ok=True)
        for old in folder.glob("*.j*"):
            old.unlink()
        files = {"config.json": json.dumps({"model_type": family}), **text_files_from_gguf(metadata)}
        for name, content in files.items():
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        self.tokens = metadata.get("tokenizer.ggml.tokens")
        self.tokenizer = open_tokenizer(folder)
        self.template = ChatTemplate(folder, self.tokenizer)
        self.generation = read_generation_config(folder, self.tokenizer.eos_id)

    def pieces(self, text):
        return [self.tokens[id] for id in self.tokenizer.encode(text)]

    def ends(self):
        return {self.tokens[id] for id in self.generation.eos_token_ids}

    def chat_ids(self, messages, tools=None):
        encoder = PromptEncoder(tokenizer=self.tokenizer, vocab_size=2**30, max_model_len=2**20, pool_tokens=2**20)
        return encoder.encode(self.template.prompt(messages, tools, {}))

    def streamed(self, ids):
        """The text of an output, made one token at a time."""
        detokenizer = Detokenizer(self.tokenizer, context=[])
        return "".join(detokenizer.decode(detokenizer.spell(id)) for id in ids)

    def write_json(self, schema):
        """The text that random logits give under a schema. They favour added and unused tokens."""
        size, ends = len(self.tokens), self.generation.eos_token_ids
        constraint = Grammars(self.tokenizer, size, ends).constraint(SamplingParams(json_schema=schema))
        rng, output = np.random.default_rng(0), []
        while not ends.intersection(output[-1:]):
            logits = rng.random(size, np.float32)
            logits[[*self.tokenizer.added_ids.values(), *range(self.tokenizer.size, size)]] += 1
            logits[np.unpackbits(constraint.allowed(output).view(np.uint8), count=size, bitorder="little") == 0] = -1
            output = [*output, int(logits.argmax())]
        return self.streamed(output[:-1])
