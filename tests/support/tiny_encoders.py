"""Tiny random embedding models and cross-encoders made by transformers, which is also their oracle."""

import json
import string

import numpy as np
import tokenizers
import torch
import transformers

from tests.support.tiny_models import SIZES, byte_tokenizer, save_random

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WIDTH, POSITIONS = 64, 80
CHARACTERS = string.ascii_lowercase + string.digits + string.punctuation
_ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]


def _tokenizer(family):
    """About one token a character."""
    if family == "bert":
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CHARACTERS, *(f"##{c}" for c in CHARACTERS)]
        return transformers.BertTokenizer({piece: id for id, piece in enumerate(pieces)})
    if family == "xlm-roberta":
        pieces = [(piece, 0.0) for piece in _ROBERTA_SPECIALS] + [(c, -5.0) for c in "\u2581" + CHARACTERS]
        return transformers.XLMRobertaTokenizer([*pieces, ("<mask>", 0.0)])
    pieces = [*_ROBERTA_SPECIALS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<mask>"]
    return transformers.RobertaTokenizer({piece: id for id, piece in enumerate(pieces)}, [])


def save_encoder(folder, family="bert", *, scores=False, **config):
    """An embedding model with no sentence-transformers files, or with `scores` a cross-encoder."""
    tokenizer = _tokenizer(family)
    sizes = {
        "vocab_size": len(tokenizer), "hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": 2, "max_position_embeddings": POSITIONS, "num_labels": 1,
        "type_vocab_size": 2 if family == "bert" else 1,
    }  # fmt: skip
    kind = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModel
    model = kind.from_config(transformers.AutoConfig.for_model(family, **sizes | config))
    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            mean = 1.0 if name.endswith("LayerNorm.weight") else 0.0
            tensor.normal_(mean, 0.3 if tensor.ndim == 1 else 1.5 * tensor.shape[1] ** -0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_decoder_embedder(folder, family="qwen3", **config):
    """As Qwen3-Embedding is published: with no LM head, an end token after each text, and last-token pooling."""
    config = transformers.AutoConfig.for_model(family, **SIZES | {"head_dim": 32} | config)
    save_random(transformers.AutoModel.from_config(config), folder)
    tokenizer = byte_tokenizer()
    ends = [("</s>", tokenizer.token_to_id("</s>"))]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="$A </s>", special_tokens=ends)
    tokenizer.save(str(folder / "tokenizer.json"))
    return add_modules(folder, {"pooling_mode_lasttoken": True}, "Normalize")


def add_modules(folder, pooling, *later):
    """Write `modules.json` and the pooling's configuration. `later` names the classes of further modules."""
    kinds = ["Transformer", "Pooling", *later]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", pooling)
    return folder


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


class Oracle:
    """transformers' own tokenizer and model, on one input at a time."""

    def __init__(self, model, *, scores=False):
        kind = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModel
        self.model = kind.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def ids(self, *texts, **options):
        return self.tokenizer(*texts, **options)["input_ids"]

    @torch.no_grad()
    def states(self, text_or_ids):
        ids = self.ids(text_or_ids) if isinstance(text_or_ids, str) else text_or_ids
        return self.model(torch.tensor([ids])).last_hidden_state[0].double().numpy()

    @torch.no_grad()
    def logit(self, query, document, **options):
        return self.model(**self.tokenizer([query], [document], return_tensors="pt", **options)).logits.item()


def vectors(results):
    return np.array([result.outputs.embedding for result in results])


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)
