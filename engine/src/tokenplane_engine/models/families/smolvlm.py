"""SmolVLM and Idefics3: a Llama beside a SigLIP tower, which sees a picture as square tiles and then once whole."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import msgspec
import numpy as np

from tokenplane import Array, UnsupportedError, checks
from tokenplane_engine.arithmetic import ceil_div, round_up
from tokenplane_engine.graph.recording import Recorder
from tokenplane_engine.layers.module import ModuleList
from tokenplane_engine.models import (
    AutoRule,
    CausalLM,
    Count,
    Epsilon,
    LayerCount,
    LayerNorm,
    Linear,
    Module,
    Parameter,
    Size,
    TensorNames,
    Value,
    ops,
)
from tokenplane_engine.models.config import activation_named
from tokenplane_engine.models.families.llama import Llama
from tokenplane_engine.models.validation import Section, validate
from tokenplane_engine.models.vision_tower import PatchEmbedding, VisionTower
from tokenplane_engine.pictures.picture import Picture
from tokenplane_engine.pictures.processor import CHANNELS, Layout, PictureProcessor, merging_order

_LONGEST_EDGE = 4096
"""Whatever `size` says."""
_AROUND_TILE = "<fake_token_around_image>"
_WHOLE_PICTURE = "<global-img>"


class Extent(msgspec.Struct, frozen=True):
    longest_edge: Size | None = None
    height: Size | None = None
    width: Size | None = None


class TilingProcessor(PictureProcessor, frozen=True):
    resample: Literal[0, 1, 2, 3, 4, 5] = 1
    size: Extent = Extent(longest_edge=4 * 364)
    max_image_size: Extent = Extent(longest_edge=364)
    do_image_splitting: bool = True
    image_seq_len: Count = 0
    """The tokens of a tile. If no file gives it, the tower does."""

    class_names: ClassVar = ("Idefics3ImageProcessor", "SmolVLMImageProcessor")

    @property
    def side(self) -> int:
        """Of a tile."""
        return self.max_image_size.longest_edge or 0

    def layout(self, picture: Picture, image_token: str) -> Layout:
        rows, columns = self._grid(picture)
        tile = image_token * self.image_seq_len
        text = ""
        for row in range(1, rows + 1):
            text += "".join(f"{_AROUND_TILE}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
            text += "\n"
        if rows:
            text += "\n"
        text += f"{_AROUND_TILE}{_WHOLE_PICTURE}{tile}{_AROUND_TILE}"
        return Layout(text, (rows * columns + 1) * self.image_seq_len)

    def tiles(self, picture: Picture) -> list[Array]:
        side = self.side
        rows, columns = self._grid(picture)
        image = self.resized(picture.decode(), *self._scaled_size(picture))
        tiles: list[Array] = []
        if rows:
            image = self.resized(image, rows * side, columns * side)
            for strip in np.vsplit(np.asarray(image), rows):
                tiles += np.hsplit(strip, columns)
        return [*tiles, np.asarray(self.resized(image, side, side))]

    def _scaled_size(self, picture: Picture) -> tuple[int, int]:
        """Return the height and width after the first resizing, which also enlarges a small picture."""
        height, width = picture.height, picture.width
        if not self.do_resize:
            return height, width
        if not self.size.longest_edge:
            return self.size.height or height, self.size.width or width
        height, width = _with_longest_edge(height, width, self.size.longest_edge)
        if picture.width >= picture.height:
            height = max(1, round_up(height, 2))
        else:
            width = max(1, round_up(width, 2))
        if max(height, width) > _LONGEST_EDGE:
            height, width = _with_longest_edge(height, width, _LONGEST_EDGE)
        return max(1, height), max(1, width)

    def _grid(self, picture: Picture) -> tuple[int, int]:
        """Return the rows and columns of tiles, or zeros if the picture is only seen whole."""
        if picture.low_detail or not self.do_image_splitting:
            return 0, 0
        height, width = self._scaled_size(picture)
        stretched = _with_longest_edge(height, width, round_up(max(height, width), self.side))
        rows, columns = (max(1, ceil_div(edge, self.side)) for edge in stretched)
        return (rows, columns) if rows * columns > 1 else (0, 0)


def _with_longest_edge(height: int, width: int, edge: int) -> tuple[int, int]:
    """Scale a size. The shorter edge is rounded down from the same float as in transformers."""
    aspect = width / height
    return (int(edge / aspect), edge) if width >= height else (edge, int(edge * aspect))


class SiglipConfig(msgspec.Struct, frozen=True):
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    num_hidden_layers: LayerCount = 12
    num_attention_heads: Size = 16
    num_channels: Literal[3] = 3
    image_size: Size = 224
    patch_size: Size = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: Epsilon = 1e-6


class OuterConfig(msgspec.Struct, frozen=True):
    vision_config: Section = None
    image_token_id: Count = 128257
    scale_factor: Size = 2


class SiglipAttention(Module):
    def __init__(self, width: int, heads: int) -> None:
        checks.require(width % heads == 0, f"the tower's num_attention_heads {heads} must divide its width {width}")
        self.head_size = width // heads
        self.q_proj = Linear(width, width, bias=True)
        self.k_proj = Linear(width, width, bias=True)
        self.v_proj = Linear(width, width, bias=True)
        self.out_proj = Linear(width, width, bias=True)

    def forward(self, x: Value) -> Value:
        return self.out_proj(ops.packed_attention(self.q_proj(x), self.k_proj(x), self.v_proj(x), self.head_size))


class SiglipMLP(Module):
    def __init__(self, config: SiglipConfig) -> None:
        self.activation = activation_named("hidden_act", config.hidden_act)
        self.fc1 = Linear(config.hidden_size, config.intermediate_size, bias=True)
        self.fc2 = Linear(config.intermediate_size, config.hidden_size, bias=True)

    def forward(self, x: Value) -> Value:
        return self.fc2(ops.activation(self.activation, self.fc1(x)))


class SiglipLayer(Module):
    def __init__(self, config: SiglipConfig) -> None:
        self.layer_norm1 = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.layer_norm2 = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.self_attn = SiglipAttention(config.hidden_size, config.num_attention_heads)
        self.mlp = SiglipMLP(config)

    def forward(self, x: Value) -> Value:
        h = x + self.self_attn(self.layer_norm1(x))
        return h + self.mlp(self.layer_norm2(h))


class SmolVLMTower(VisionTower):
    processor_class = TilingProcessor
    tensor_names: ClassVar = {
        "patch_embedding": "vision_model.embeddings.patch_embedding",
        "position_table": "vision_model.embeddings.position_embedding.weight",
        "layers": "vision_model.encoder.layers",
        "post_layernorm": "vision_model.post_layernorm",
        "projection": "connector.modality_projection.proj",
    }

    def __init__(self, config: Mapping[str, Any], processor: TilingProcessor, text_width: int) -> None:
        outer = validate(config, OuterConfig)
        vision = validate(outer.vision_config or {}, SiglipConfig)
        width = vision.hidden_size
        self.image_token_id = outer.image_token_id
        self.merge = outer.scale_factor
        self.patch_size = vision.patch_size
        self.patches_per_side = vision.image_size // vision.patch_size
        self.max_patches = self.patches_per_side**2
        self.processor = self._fitted(processor, vision)

        self.patch_embedding = PatchEmbedding((CHANNELS, self.patch_size, self.patch_size), width)
        self.position_table = Parameter((self.max_patches, width))
        self.layers = ModuleList(SiglipLayer(vision) for _ in range(vision.num_hidden_layers))
        self.post_layernorm = LayerNorm(width, vision.layer_norm_eps)
        self.projection = Linear(width * self.merge**2, text_width)

    def inputs(self, tile: Array, position_table: Array) -> dict[str, Array]:
        patches = self.processor.patches(tile, self.patch_size, self.merge)
        positions = position_table.reshape(self.patches_per_side, self.patches_per_side, -1)
        return {"pixels": patches.reshape(len(patches), -1), "positions": merging_order(positions, self.merge)}

    def encode(self, recorder: Recorder) -> list[Value]:
        x = self.patch_embedding(recorder.input("pixels", self.patch_embedding.inputs))
        h = self.layers(x + recorder.input("positions", x.width))
        return [self.post_layernorm(h)]

    def connect(self, levels: Sequence[Value]) -> list[Value]:
        return [self.projection(levels[0])]

    def _fitted(self, processor: TilingProcessor, vision: SiglipConfig) -> TilingProcessor:
        """Check that the processor makes this tower's tiles, and complete it."""
        checks.require(
            self.patches_per_side and self.patches_per_side % self.merge == 0,
            f"scale_factor {self.merge} must divide the {self.patches_per_side} patches of a tile's side",
        )
        tokens = self.max_patches // self.merge**2
        if processor.side != vision.image_size:
            raise UnsupportedError(f"max_image_size must have the tower's longest_edge, {vision.image_size}")
        checks.require(processor.image_seq_len in (0, tokens), f"image_seq_len must be the tower's, {tokens}")
        size = processor.size
        checks.require(
            size.longest_edge or (size.height and size.width), "size must have longest_edge, or height and width"
        )
        return msgspec.structs.replace(processor, image_seq_len=tokens)


class Idefics3(Llama):
    model_types: ClassVar[tuple[str, ...]] = ("idefics3",)
    tensor_names = TensorNames(prefix="text_model.")
    has_vision_tower = True
    vision_tower = SmolVLMTower
    onnx_operators = None

    @classmethod
    def for_text_config(cls, text_config: Mapping[str, Any]) -> type[CausalLM]:
        model_type = text_config.get("model_type", "llama")
        if model_type not in Llama.model_types:
            raise UnsupportedError(f"text_config's model_type {model_type!r:.40} is not supported: use llama")
        return cls


class SmolVLM(Idefics3):
    model_types = ("smolvlm",)
    tokenizer_rule = AutoRule(imposed_class="TokenizersBackend")
