"""Small vocabularies, trained here, in each of the forms that model folders have."""

import functools
import io
import json

import sentencepiece
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.support.paths import ROOT
from tokenplane_engine.models.loading import open_tokenizer
from tokenplane_engine.text.chat import ChatTemplate
from tokenplane_engine.text.prompts import PromptEncoder

PASSAGE = (ROOT / "tests/data/passage.txt").read_text(encoding="utf-8")


@functools.cache
def _byte_level_json():
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator([PASSAGE, "12 123 1234 it'S (the) " * 20], trainer)
    return tokenizer.to_str()


def byte_level(special=(), added=()):
    tokenizer = tokenizers.Tokenizer.from_str(_byte_level_json())
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(added))
    return tokenizer


@functools.cache
def sentencepiece_file(kind="bpe", **options):
    """The bytes of a `tokenizer.model`, by default trained as Llama 2's was."""
    as_llama = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*PASSAGE.splitlines(), "<s> </s> [INST] [/INST]"]),
        model_writer=file,
        model_type=kind,
        vocab_size=500,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
        **as_llama | options,
    )
    return file.getvalue()


def llama_2(*, normalized):
    """A `tokenizer.json` of Llama 2's form, whose normalizer puts a space before each text."""
    processor = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_file())
    ids = {processor.id_to_piece(id): id for id in range(processor.vocab_size())}
    merges = transformers.tokenization_utils_base.generate_merges(ids)
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    special = [tokenizers.AddedToken(text, special=True, normalized=normalized) for text in ("<unk>", "<s>", "</s>")]
    tokenizer.add_special_tokens(special)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def save(folder, vocabulary, family="llama", files=None, **settings):
    """Write a folder with no weights. `vocabulary` is a tokenizer, or the bytes of a `tokenizer.model`."""
    folder.mkdir(exist_ok=True)
    if isinstance(vocabulary, bytes):
        (folder / "tokenizer.model").write_bytes(vocabulary)
    else:
        vocabulary.save(str(folder / "tokenizer.json"))
    written = {"config.json": {"model_type": family}, "tokenizer_config.json": settings, **(files or {})}
    for name, value in written.items():
        (folder / name).write_text(json.dumps(value))
    return folder


class Pair:
    """Our tokenizer and template for a folder, and transformers' as their judge."""

    def __init__(self, folder):
        self.judge = transformers.AutoTokenizer.from_pretrained(folder)
        self.tokenizer = open_tokenizer(folder)
        self.template = ChatTemplate(folder, self.tokenizer)
        self.encoder = PromptEncoder(tokenizer=self.tokenizer, vocab_size=2**30, max_model_len=2**20, pool_tokens=2**20)

    def text(self, messages, tools=None, **variables):
        return self.template.prompt(messages, tools, variables).text

    def ids(self, messages, tools=None, **variables):
        return self.encoder.encode(self.template.prompt(messages, tools, variables))

    def expected_text(self, messages, tools=None, **variables):
        options = {"add_generation_prompt": not variables.get("continue_final_message"), **variables}
        return self.judge.apply_chat_template(messages, tools=tools, tokenize=False, **options)

    def expected_ids(self, messages, tools=None, **variables):
        return self.judge.encode(self.expected_text(messages, tools, **variables), add_special_tokens=False)

    def added_in(self, ids):
        """The added tokens among `ids`, in order."""
        added = self.judge.added_tokens_decoder
        return [added[id].content for id in ids if id in added]
