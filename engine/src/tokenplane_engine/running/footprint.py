"""The memory that a model needs beside its weights and its pages."""

import math

from tokenplane import DTYPES
from tokenplane_engine.models.config import ModelConfig


def activation_bytes(config: ModelConfig, rows: int, outputs: int, dtype: str) -> int:
    """An upper estimate. Shapes double in size, so all of them together take twice the largest."""
    attention = (config.heads + config.kv_heads) * config.head_size
    row = (7 + config.deepstack) * config.hidden_size + 2 * config.intermediate_size + 3 * attention
    if config.recurrent:
        row += 2 * config.recurrent.conv_size + 4 * config.recurrent.output_size
    return 2 * ((rows + outputs) * row + outputs * config.logits_size) * DTYPES[dtype].itemsize


def state_bytes(config: ModelConfig) -> int:
    """Of one sequence, in all the recurrent layers."""
    return 4 * config.recurrent_layers * sum(map(math.prod, config.recurrent.shapes)) if config.recurrent else 0
