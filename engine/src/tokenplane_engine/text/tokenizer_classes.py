"""Reproduces the tokenizer classes of transformers that a model folder may name.

A class keeps a folder's vocabulary and merges, but sets its own rules for splitting text, whatever `tokenizer.json`
says. Only the generic class, which is None here, takes that file as it is.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from tokenplane import UnsupportedError

SPACE = "\u2581"
"""How a SentencePiece vocabulary spells a space."""

Settings = Mapping[str, Any]


@attrs.frozen(kw_only=True)
class TokenizerClass:
    """Describes what one of transformers' classes does on top of a folder's vocabulary."""

    set_rules: Callable[[Any, Settings], None]
    """Gives a `tokenizers.Tokenizer` the class's normalizer, pre-tokenizer and decoder."""
    default_tokens: Mapping[str, str]
    """The special tokens that the class has if the folder does not name them."""
    adds_bos: bool | None = None
    """Whether a text starts with BOS. None leaves that to `tokenizer.json`."""
    resets_special_tokens: bool = False
    """Whether special tokens lose options such as `lstrip`."""
    model_class: type = models.BPE
    """The kind of vocabulary that it takes."""
    keeps_character_map: bool = False
    """Whether it keeps the SentencePiece character map in `tokenizer.json`."""
    templates: tuple[str, str] | None = None
    """What it puts around one text, and around a pair, where `{cls_token}` stands for that special token."""

    def post_processor(self, backend: Any, special_tokens: Mapping[str, str]) -> Any:
        """Make its `templates` for a `tokenizers.Tokenizer` that has all its special tokens."""
        assert self.templates is not None
        single, pair = ([piece.format_map(special_tokens) for piece in text.split()] for text in self.templates)
        ids = [(token, backend.token_to_id(token)) for token in set(special_tokens.values())]
        return processors.TemplateProcessing(single=single, pair=pair, special_tokens=ids)


def _set_model_options(backend: Any, *, byte_fallback: bool, unk_token: str | None = None) -> None:
    model = backend.model
    model.byte_fallback = byte_fallback
    model.fuse_unk = byte_fallback
    model.unk_token = unk_token
    model.dropout = None
    model.continuing_subword_prefix = None
    model.end_of_word_suffix = None
    model.ignore_merges = False


def sentencepiece_decoder(*, strips_prefix: bool) -> Any:
    """Return the decoder of a SentencePiece vocabulary. `strips_prefix` drops the space before the first word."""
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if strips_prefix:
        steps.append(decoders.Strip(content=" ", left=1))
    return decoders.Sequence(steps)


def _llama_rules(backend: Any, settings: Settings) -> None:
    has_prefix = settings.get("add_prefix_space") is not False
    if not has_prefix:
        scheme = "never"
    elif settings.get("legacy"):
        scheme = "always"
    else:
        scheme = "first"
    _set_model_options(backend, byte_fallback=True)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    backend.decoder = sentencepiece_decoder(strips_prefix=has_prefix)


def _code_llama_rules(backend: Any, settings: Settings) -> None:
    _llama_rules(backend, {**settings, "legacy": False})
    backend.model.unk_token = "<unk>"
    backend.decoder = sentencepiece_decoder(strips_prefix=True)


def _gemma_rules(backend: Any, settings: Settings) -> None:
    _set_model_options(backend, byte_fallback=True, unk_token="<unk>")
    backend.normalizer = normalizers.Replace(" ", SPACE)
    backend.decoder = sentencepiece_decoder(strips_prefix=False)


def _gpt2_rules(backend: Any, settings: Settings) -> None:
    _set_model_options(backend, byte_fallback=False)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()


def _gpt_neox_rules(backend: Any, settings: Settings) -> None:
    _gpt2_rules(backend, settings)
    backend.normalizer = normalizers.NFC()


def _qwen_rules(letters: str, backend: Any, settings: Settings) -> None:
    """`letters` is the Unicode categories that a word is made of."""
    kinds_of_word = [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+",
        r"\p{N}",
        rf" ?[^\s{letters}\p{{N}}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
    words = pre_tokenizers.Split(Regex("|".join(kinds_of_word)), behavior="isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False)
    _gpt_neox_rules(backend, settings)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])


def _bert_rules(backend: Any, settings: Settings) -> None:
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()


def _xlm_roberta_rules(backend: Any, settings: Settings) -> None:
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    marks_words = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marks_words])
    backend.decoder = decoders.Metaspace(SPACE, prepend_scheme=scheme)


_BERT_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_ROBERTA_TOKENS = {
    "bos_token": "<s>", "eos_token": "</s>", "cls_token": "<s>", "sep_token": "</s>", "unk_token": "<unk>",
    "pad_token": "<pad>", "mask_token": "<mask>",
}  # fmt: skip
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_INFILLING_TOKENS = {
    "prefix_token": f"{SPACE}<PRE>",
    "middle_token": f"{SPACE}<MID>",
    "suffix_token": f"{SPACE}<SUF>",
    "eot_token": f"{SPACE}<EOT>",
    "fill_token": "<FILL_ME>",
}
_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
_GPT2_TOKENS = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")
_QWEN_TOKENS = dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>")

_CLASSES = {
    "BertTokenizer": TokenizerClass(
        set_rules=_bert_rules,
        default_tokens=_BERT_TOKENS,
        model_class=models.WordPiece,
        templates=("{cls_token} $A {sep_token}", "{cls_token} $A {sep_token} $B:1 {sep_token}:1"),
    ),
    "RobertaTokenizer": TokenizerClass(
        set_rules=_gpt2_rules,
        default_tokens=_ROBERTA_TOKENS,
        templates=("{cls_token} $A {sep_token}", "{cls_token} $A {sep_token} {sep_token} $B {sep_token}"),
    ),
    "XLMRobertaTokenizer": TokenizerClass(
        set_rules=_xlm_roberta_rules,
        default_tokens=_ROBERTA_TOKENS,
        model_class=models.Unigram,
        keeps_character_map=True,
        templates=("{bos_token} $A {eos_token}", "{bos_token} $A {eos_token} {eos_token} $B {eos_token}"),
    ),
    "LlamaTokenizer": TokenizerClass(set_rules=_llama_rules, default_tokens=_LLAMA_TOKENS),
    "CodeLlamaTokenizer": TokenizerClass(
        set_rules=_code_llama_rules, default_tokens=_LLAMA_TOKENS | _INFILLING_TOKENS, adds_bos=True
    ),
    "GemmaTokenizer": TokenizerClass(set_rules=_gemma_rules, default_tokens=_GEMMA_TOKENS),
    "GPT2Tokenizer": TokenizerClass(set_rules=_gpt2_rules, default_tokens=_GPT2_TOKENS),
    "GPTNeoXTokenizer": TokenizerClass(
        set_rules=_gpt_neox_rules, default_tokens=_GPT2_TOKENS | {"pad_token": "<|padding|>"}, adds_bos=False
    ),
    "Qwen2Tokenizer": TokenizerClass(
        set_rules=functools.partial(_qwen_rules, r"\p{L}"), default_tokens=_QWEN_TOKENS, resets_special_tokens=True
    ),
    "Qwen3_5Tokenizer": TokenizerClass(
        set_rules=functools.partial(_qwen_rules, r"\p{L}\p{M}"), default_tokens=_QWEN_TOKENS
    ),
}
_UNSUPPORTED = """
    Albert Bart Barthez Bartpho BertGeneration BertJapanese Bertweet BigBird BioGpt Blenderbot BlenderbotSmall
    ByT5 CLIP CTRL Camembert Canine Clvp Cohere Cpm CpmAnt DPRQuestionEncoder Deberta DebertaV2 Dia Ergo Esm Esmc
    FNet FSMT Flaubert Funnel GPTNeoXJapanese GPTSw3 Herbert LED Lasr LayoutLMv2 LayoutLMv3 LayoutXLM Luke Lxmert
    M2M100 MBart MBart50 MLuke MPNet Marian MarkupLM Mgpstr MobileBert Mvp MyT5 Nllb Nougat OpenAIGPT PLBart
    Parakeet Pegasus Perceiver Phobert ProphetNet Rag Reformer RemBert RoCBert RoFormer SeamlessM4T Siglip
    Siglip2 Speech2Text SpeechT5 Splinter T5 Tapas Tipsv2 Udop VideoPrism Vits Wav2Vec2CTC Wav2Vec2PhonemeCTC
    Whisper XGLM XLM XLNet
"""
"""transformers' other classes, less the word Tokenizer. A name that it does not know stands for the generic class."""


@attrs.frozen(kw_only=True)
class AutoRule:
    """Says how `AutoTokenizer` treats the folders of one `model_type`. Each family states its own."""

    imposed_class: str | None = None
    """The class that overrules the one that the folder names."""
    default_class: str = "TokenizersBackend"
    """The class for a folder that names none."""
    honours_fix_mistral_regex: bool = False


def choose_class(settings: Settings, config: Settings, rule: AutoRule, *, is_byte_level: bool) -> TokenizerClass | None:
    """Return the class that `AutoTokenizer` picks, given `tokenizer_config.json` and `config.json`."""
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    name = str(rule.imposed_class or declared or rule.default_class).removesuffix("Fast")
    if name == "LlamaTokenizer" and is_byte_level:  # Llama 3 and DeepSeek folders name Llama 2's class by mistake.
        return None
    if name.removesuffix("Tokenizer") in _UNSUPPORTED.split():
        raise UnsupportedError(
            f"tokenizer_class {name!r:.60} is not supported: if tokenizer.json describes the tokenizer in full, "
            'set tokenizer_class to "TokenizersBackend" in tokenizer_config.json'
        )
    return _CLASSES.get(name)


def fix_mistral_regex(backend: Any, config: Settings, rule: AutoRule) -> None:
    """Replace the rule for words that Mistral's large vocabularies were published with before transformers 5."""
    is_old = str(config.get("transformers_version") or "4").startswith("4")
    if not (is_old and rule.honours_fix_mistral_regex and backend.get_vocab_size() > 100_000):
        return
    if not isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence):
        raise UnsupportedError("fix_mistral_regex is not supported for this tokenizer.json: remove the setting")
    lead = r"[^\r\n\p{L}\p{N}]?"
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    kinds_of_word = [
        f"{lead}{upper}*{lower}+",
        f"{lead}{upper}+{lower}*",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
    backend.pre_tokenizer[0] = pre_tokenizers.Split(Regex("|".join(kinds_of_word)), behavior="isolated")
