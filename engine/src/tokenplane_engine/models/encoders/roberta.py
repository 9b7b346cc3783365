"""RoBERTa and XLM-RoBERTa: BERT with positions that count from the padding token's id, and a head of other names."""

from tokenplane_engine.graph import ops
from tokenplane_engine.graph.recording import Value
from tokenplane_engine.layers.linear import Linear
from tokenplane_engine.layers.module import Module
from tokenplane_engine.models.encoders.bert import Bert, BertConfig
from tokenplane_engine.models.validation import Count, Size
from tokenplane_engine.text.tokenizer_classes import AutoRule


class RobertaConfig(BertConfig, frozen=True):
    vocab_size: Size = 50265
    pad_token_id: Count = 1

    @property
    def max_length(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1


class XlmRobertaConfig(RobertaConfig, frozen=True):
    vocab_size: Size = 30522


class ClassificationHead(Module):
    def __init__(self, width: int) -> None:
        self.dense = Linear(width, width, bias=True, quantize=False)
        self.out_proj = Linear(width, 1, bias=True, quantize=False)

    def forward(self, x: Value) -> Value:
        return self.out_proj(ops.tanh(self.dense(x)))


class Roberta(Bert):
    model_types = ("roberta",)
    config_class = RobertaConfig
    tokenizer_rule = AutoRule(default_class="RobertaTokenizer")
    prefix = "roberta."

    @property
    def padding_id(self) -> int | None:
        return self.config.pad_token_id

    def make_head(self, width: int) -> None:
        self.classifier = ClassificationHead(width)

    def head(self, hidden: Value) -> Value:
        return self.classifier(hidden)


class XlmRoberta(Roberta):
    model_types = ("xlm-roberta",)
    config_class = XlmRobertaConfig
    tokenizer_rule = AutoRule(default_class="XLMRobertaTokenizer")
