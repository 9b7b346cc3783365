"""The vision tower of Qwen3-VL and Qwen3.5. It sees a picture whole, at about its own size and shape."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import msgspec
import numpy as np

from tokenplane import Array, InvalidInputError, UnsupportedError, checks
from tokenplane_engine.graph.recording import Recorder
from tokenplane_engine.layers.module import ModuleList
from tokenplane_engine.models import (
    Count,
    Factor,
    LayerCount,
    LayerNorm,
    Linear,
    Module,
    PackedLinear,
    Parameter,
    Size,
    Value,
    ops,
)
from tokenplane_engine.models.config import activation_named
from tokenplane_engine.models.validation import Section, validate
from tokenplane_engine.models.vision_tower import PatchEmbedding, VisionTower
from tokenplane_engine.pictures.picture import Picture
from tokenplane_engine.pictures.processor import CHANNELS, Deviations, Layout, Means, PictureProcessor, merging_order

DEFAULT_MAX_PATCHES = 16384
"""The published settings allow 65,536, for which attention is 16 times the work."""
_LOW_DETAIL_PIXELS = 512 * 512
_MAX_ASPECT = 200
_EPS = 1e-6


class Area(msgspec.Struct, frozen=True):
    """The fewest pixels of a resized picture, and the most. The names are transformers'."""

    shortest_edge: Size = 56 * 56
    longest_edge: Size = 28 * 28 * 1280


class ScalingProcessor(PictureProcessor, frozen=True):
    image_mean: Means = (0.48145466, 0.4578275, 0.40821073)
    image_std: Deviations = (0.26862954, 0.26130258, 0.27577711)
    size: Area = Area()
    min_pixels: Size | None = None
    max_pixels: Size | None = None
    """These two take precedence over `size`."""
    patch_size: Size = 14
    temporal_patch_size: Size = 2
    merge_size: Size = 2

    class_names: ClassVar = ("Qwen2VLImageProcessor",)

    @classmethod
    def within_limits(cls, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        own = validate(saved, cls)
        most = min(own.most_pixels, DEFAULT_MAX_PATCHES * own.patch_size**2)
        size = {"shortest_edge": own.fewest_pixels, "longest_edge": most}
        return {**saved, "size": size, "min_pixels": None, "max_pixels": None}

    @property
    def fewest_pixels(self) -> int:
        return self.min_pixels or self.size.shortest_edge

    @property
    def most_pixels(self) -> int:
        return self.max_pixels or self.size.longest_edge

    @property
    def token_side(self) -> int:
        """The side of the square of pixels that becomes one token."""
        return self.patch_size * self.merge_size

    def layout(self, picture: Picture, image_token: str) -> Layout:
        rows, columns = self._grid(picture)
        return Layout(image_token * (rows * columns), rows * columns, (rows, columns))

    def tiles(self, picture: Picture) -> list[Array]:
        rows, columns = self._grid(picture)
        return [np.asarray(self.resized(picture.decode(), rows * self.token_side, columns * self.token_side))]

    def _grid(self, picture: Picture) -> tuple[int, int]:
        """Return the rows and columns of tokens: the nearest to the picture's own size, within the allowed area."""
        height, width, side = picture.height, picture.width, self.token_side
        if max(height, width) > _MAX_ASPECT * min(height, width):
            raise InvalidInputError(f"it is {width} x {height}, and one side may be only {_MAX_ASPECT} times the other")
        most = min(self.most_pixels, _LOW_DETAIL_PIXELS) if picture.low_detail else self.most_pixels
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 > most:
            shrink = math.sqrt(height * width / most)
            return max(1, math.floor(height / shrink / side)), max(1, math.floor(width / shrink / side))
        if rows * columns * side**2 < self.fewest_pixels:
            growth = math.sqrt(self.fewest_pixels / (height * width))
            return math.ceil(height * growth / side), math.ceil(width * growth / side)
        return rows, columns


class AxialRope(msgspec.Struct, frozen=True):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Factor = 10_000


class TowerConfig(msgspec.Struct, frozen=True):
    depth: LayerCount = 27
    hidden_size: Size = 1152
    hidden_act: str = "gelu_pytorch_tanh"
    intermediate_size: Size = 4304
    num_heads: Size = 16
    in_channels: Literal[3] = 3
    patch_size: Size = 16
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2
    out_hidden_size: Size = 3584
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[Count, ...] = (8, 16, 24)
    rope_parameters: AxialRope | None = None

    other_names: ClassVar = {"num_attention_heads": "num_heads", "num_hidden_layers": "depth"}

    @property
    def head_size(self) -> int:
        checks.require(
            self.hidden_size % (4 * self.num_heads) == 0,
            f"the tower's hidden_size {self.hidden_size} must be a multiple of 4 times its num_heads {self.num_heads}",
        )
        return self.hidden_size // self.num_heads


class OuterConfig(msgspec.Struct, frozen=True):
    vision_config: Section = None
    image_token_id: Count | None = None


class TowerAttention(Module):
    def __init__(self, config: TowerConfig) -> None:
        width = config.hidden_size
        self.head_size = config.head_size
        self.qkv = PackedLinear(width, {"q": width, "k": width, "v": width}, bias=True)
        self.proj = Linear(width, width, bias=True)

    def forward(self, x: Value, cos: Value, sin: Value) -> Value:
        queries, keys, values = self.qkv.split(x)
        queries = ops.rotate_rows(queries, cos, sin, self.head_size)
        keys = ops.rotate_rows(keys, cos, sin, self.head_size)
        return self.proj(ops.packed_attention(queries, keys, values, self.head_size))


class TowerMLP(Module):
    def __init__(self, inputs: int, inner: int, outputs: int, activation: str) -> None:
        self.activation = activation
        self.linear_fc1 = Linear(inputs, inner, bias=True)
        self.linear_fc2 = Linear(inner, outputs, bias=True)

    def forward(self, x: Value) -> Value:
        return self.linear_fc2(ops.activation(self.activation, self.linear_fc1(x)))


class TowerBlock(Module):
    def __init__(self, config: TowerConfig) -> None:
        width = config.hidden_size
        self.norm1 = LayerNorm(width, _EPS)
        self.norm2 = LayerNorm(width, _EPS)
        self.attn = TowerAttention(config)
        self.mlp = TowerMLP(width, config.intermediate_size, width, activation_named("hidden_act", config.hidden_act))

    def forward(self, x: Value, cos: Value, sin: Value) -> Value:
        h = x + self.attn(self.norm1(x), cos, sin)
        return h + self.mlp(self.norm2(h))


class Merger(TowerMLP):
    """The tower applies `norm` itself: the last merger's to each patch, and the others' to the merged rows."""

    def __init__(self, config: TowerConfig, norm_width: int) -> None:
        merged = config.hidden_size * config.spatial_merge_size**2
        super().__init__(merged, merged, config.out_hidden_size, "gelu")
        self.norm = LayerNorm(norm_width, _EPS)


class Qwen3VLTower(VisionTower):
    processor_class = ScalingProcessor
    prefix = "visual."
    tensor_names: ClassVar = {"patch_embedding": "patch_embed.proj", "position_table": "pos_embed.weight"}
    default_image_token_id: ClassVar[int] = 151655
    has_deepstack: ClassVar[bool] = True

    def __init__(self, config: Mapping[str, Any], processor: ScalingProcessor, text_width: int) -> None:
        outer = validate(config, OuterConfig)
        self.config = vision = validate(outer.vision_config or {}, TowerConfig)
        self.deepstack_layers = vision.deepstack_visual_indexes if self.has_deepstack else ()
        self._check(processor, text_width)
        width = vision.hidden_size
        self.processor = processor
        self.image_token_id = self.default_image_token_id if outer.image_token_id is None else outer.image_token_id
        self.merge = vision.spatial_merge_size
        self.max_patches = max(1, processor.most_pixels // vision.patch_size**2)

        patch_shape = (CHANNELS, vision.temporal_patch_size, vision.patch_size, vision.patch_size)
        self.patch_embedding = PatchEmbedding(patch_shape, width)
        self.position_table = Parameter((vision.num_position_embeddings, width))
        self.blocks = ModuleList(TowerBlock(vision) for _ in range(vision.depth))
        self.merger = Merger(vision, width)
        self.deepstack_mergers = [Merger(vision, width * self.merge**2) for _ in self.deepstack_layers]
        self.deepstack_merger_list = ModuleList(self.deepstack_mergers)

    def inputs(self, tile: Array, position_table: Array) -> dict[str, Array]:
        config = self.config
        rows, columns = tile.shape[0] // config.patch_size, tile.shape[1] // config.patch_size
        patches = self.processor.patches(tile, config.patch_size, self.merge)
        frames = np.repeat(patches[:, :, None], config.temporal_patch_size, axis=2)  # A picture is a still video.

        side = math.isqrt(len(position_table))
        positions = position_table[: side * side].reshape(side, side, -1)
        positions = _stretched(_stretched(positions, columns, axis=1), rows, axis=0)

        # Half of a head's pairs turn with the patch's row, and half with its column.
        pairs = config.head_size // 4
        theta = (config.rope_parameters or AxialRope()).rope_theta
        frequencies = (theta ** -(np.arange(pairs) / pairs)).astype(np.float32)
        places = merging_order(np.indices((rows, columns), np.float32).transpose(1, 2, 0), self.merge)
        angles = (places[:, :, None] * frequencies).reshape(len(places), -1)
        return {
            "pixels": frames.reshape(len(frames), -1),
            "positions": merging_order(positions, self.merge),
            "cos": np.cos(angles),
            "sin": np.sin(angles),
        }

    def encode(self, recorder: Recorder) -> list[Value]:
        x = self.patch_embedding(recorder.input("pixels", self.patch_embedding.inputs))
        h = x + recorder.input("positions", x.width)
        cos = recorder.input("cos", self.config.head_size // 2)
        sin = recorder.input("sin", self.config.head_size // 2)
        features = []
        for index, block in enumerate(self.blocks.modules):
            h = block(h, cos, sin)
            if index in self.deepstack_layers:
                features.append(h)
        return [self.merger.norm(h), *features]

    def connect(self, levels: Sequence[Value]) -> list[Value]:
        last, *features = levels
        merged = [merger(merger.norm(x)) for merger, x in zip(self.deepstack_mergers, features, strict=True)]
        return [self.merger(last), *merged]

    def _check(self, processor: ScalingProcessor, text_width: int) -> None:
        config = self.config
        if not processor.do_resize:
            raise UnsupportedError("do_resize false is not supported: a picture must be a whole number of patches")
        for name, value in (
            ("patch_size", config.patch_size),
            ("temporal_patch_size", config.temporal_patch_size),
            ("merge_size", config.spatial_merge_size),
        ):
            checks.require(getattr(processor, name) == value, f"the processor's {name} must be the tower's, {value}")
        checks.require(config.out_hidden_size == text_width, f"out_hidden_size must be the hidden_size, {text_width}")
        checks.require(
            list(self.deepstack_layers) == [index for index in range(config.depth) if index in self.deepstack_layers],
            f"deepstack_visual_indexes must list some of the tower's {config.depth} layers, in order",
        )


class Qwen35Tower(Qwen3VLTower):
    default_image_token_id = 248056
    has_deepstack = False


def _stretched(table: Array, count: int, axis: int) -> Array:
    """Interpolate linearly to `count` entries along an axis. The first entry and the last stay as they are."""
    last = table.shape[axis] - 1
    places = np.arange(count, dtype=np.float32) * np.float32(last) / np.float32(max(1, count - 1))
    below = places.astype(np.intp)
    shares = (places - np.floor(places)).reshape(-1, *[1] * (table.ndim - 1 - axis))
    lower, upper = table.take(below, axis), table.take(np.minimum(below + 1, last), axis)
    return np.asarray(lower + (upper - lower) * shares)
