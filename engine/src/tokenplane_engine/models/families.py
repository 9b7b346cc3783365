"""Which class runs a configuration."""

from tokenplane_engine.checkpoints.tensors import row_count
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.decoder import Decoder
from tokenplane_engine.models.llama import Llama
from tokenplane_engine.models.nemotron_h import NemotronH
from tokenplane_engine.models.qwen3_5 import Qwen35

_CLASSES: dict[str, type[Decoder]] = {"qwen3_5": Qwen35, "nemotron_h": NemotronH}


def decoder_class(config: ModelConfig) -> type[Decoder]:
    return _CLASSES.get(config.family, Llama)


def projections(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each projection that runs in a layer, by its module's name."""
    family = decoder_class(config)
    shapes = family.tensor_shapes(config)
    return {
        part: (shapes[f"{module}.weight"][1], row_count(rows, shapes[f"{module}.weight"][0]))
        for module, parts in family.parts(config).items()
        for part, rows in parts.items()
    }
