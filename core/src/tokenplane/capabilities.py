"""What an open device declares about itself. The engine and the conformance suite adapt to it."""

import math
from collections.abc import Mapping

import attrs

from tokenplane import checks
from tokenplane.buffers import FLOAT_DTYPES, KV_DTYPES, BufferSpec, Purpose
from tokenplane.errors import UnsupportedError
from tokenplane.quantization import FORMAT_FEATURES, QuantFormat

_float_dtypes = checks.rule(
    lambda names: isinstance(names, tuple) and bool(names) and set(names) <= set(FLOAT_DTYPES),
    f"a non-empty tuple of {', '.join(FLOAT_DTYPES)}",
)
_kv_dtypes = checks.rule(
    lambda names: isinstance(names, tuple) and bool(names) and set(names) <= set(KV_DTYPES) and names[0] != "int8",
    f"a non-empty tuple of {', '.join(KV_DTYPES)} that starts with a float dtype",
)
_format_features = checks.rule(
    lambda names: isinstance(names, tuple) and set(names) <= set(FORMAT_FEATURES),
    f"a tuple of {', '.join(FORMAT_FEATURES)}",
)


@attrs.frozen(kw_only=True)
class Capabilities:
    """What a device declares about itself. Every default is that of a simple float32 device with no restriction."""

    device_name: str = "unknown"
    """What reports call the device."""
    sdk_version: str = ""
    """The name and version of the vendor's software, for reports."""
    ran_on: str = attrs.field(default="hardware", validator=checks.one_of(("hardware", "emulator", "mock")))
    """What runs the kernels: "hardware", an "emulator" or a "mock"."""

    # Precision
    weight_dtypes: tuple[str, ...] = attrs.field(default=FLOAT_DTYPES, validator=_float_dtypes)
    """Weights stored in one of these keep their width; any other is converted to the first."""
    weight_formats: tuple[QuantFormat, ...] = ()
    """Quantised formats that it can store. The `quantization` option takes the first that suits a matrix."""
    weight_features: tuple[str, ...] = attrs.field(default=(), validator=_format_features)
    """It also stores every format whose `feature` is one of these, and whose group size is a multiple of 16.
    A buffer in a format that it does not store lives on the fallback backend."""
    quantization_remedy: str = ""
    """What to use in place of a width that is not among those. If set, the engine refuses it with these words."""
    own_formats: Mapping[str, float] = attrs.field(factory=dict, hash=False)
    """Formats to which it rounds float weights itself, each with its bits for a weight. For a quantised file's
    matrix whose format it lacks, the engine names the nearest of these as `BufferSpec.own_format`."""
    kv_dtypes: tuple[str, ...] = attrs.field(default=FLOAT_DTYPES, validator=_kv_dtypes)
    """Those of `KV_DTYPES` in which it can hold a KV cache. The first is the default, and is a float dtype."""
    activation_dtype: str = attrs.field(default="float32", validator=checks.one_of(FLOAT_DTYPES))
    """The dtype of activations, logits and constants."""
    accumulation_dtype: str = attrs.field(default="float32", validator=checks.one_of(FLOAT_DTYPES))
    """The dtype of sums and other arithmetic inside a kernel."""
    quantized_activation_bits: int | None = attrs.field(default=None, validator=checks.integer(2, optional=True))
    """If set, a product with quantised weights, in a `Linear` or in `Experts`, may round its input to signed integers
    of this width, scaled by the largest magnitude in each row and weight group."""
    batch_invariant: bool = False
    """A row's result has the same bits whatever the other rows, the chunking and the block size."""

    # Memory
    tensor_parallel_size: int = attrs.field(default=1, validator=checks.integer())
    """The chips that it has opened as this one device. Every size in bytes, here and in `memory_info`, is of one."""
    memories: tuple[str, ...] = ("device",)
    """The values that `BufferSpec.memory` may take."""
    max_buffer_bytes: int | None = attrs.field(default=None, validator=checks.integer(optional=True))
    """The largest buffer that it can allocate, as `stored_bytes` counts it. None: any.
    A backend that pads should declare less than its true limit."""
    memory_bytes: int | None = attrs.field(default=None, validator=checks.integer(optional=True))
    """The size of its "device" memory, for a backend with no `memory_info` hook. None: unknown."""
    copy_streams: int = attrs.field(default=0, validator=checks.integer(0))
    """How many streams a copy may name."""
    kv_memories: tuple[str, ...] | None = None
    """The memories that can hold a KV cache. None: all."""
    weight_bits: float | None = attrs.field(default=None, validator=checks.number(0, above=True, optional=True))
    """If set, it packs each element of an unquantised `WEIGHT` into so many bits, and the engine budgets for that."""
    kv_bits: float | None = attrs.field(default=None, validator=checks.number(0, above=True, optional=True))
    """If set, it packs each element of a float KV cache into so many bits, and the engine budgets for that."""
    lazy_memory: bool = False
    """An allocation costs nothing until it is written, so the engine reuses pages before it takes new ones."""
    tied_embeddings: bool = True
    """One `WEIGHT` buffer can serve both `Embedding` and `Linear`. If not, the engine stores two."""
    finite_kv: bool = False
    """Attention is only right if the unused slots of the cache are finite, so the engine zeroes them."""

    # Shapes
    default_block_size: int = attrs.field(default=16, validator=checks.integer())
    """The tokens in a block of the KV cache, unless the user chooses."""
    block_size_multiple: int = attrs.field(default=1, validator=checks.integer())
    """Every block size must be a multiple of this."""
    head_sizes: tuple[int, ...] | None = None
    """The head sizes that its KV cache can have. None: any."""
    max_sequences: int | None = attrs.field(default=None, validator=checks.integer(optional=True))
    """The most sequences in a decoder's step, padding included. It does not limit `PackedAttention`."""
    max_prefill_sequences: int | None = attrs.field(default=None, validator=checks.integer(optional=True))
    """The most sequences in a prefill step. It needs `mixed_steps=False`."""
    max_rows: int | None = attrs.field(default=None, validator=checks.integer(optional=True))
    """The most rows in one step, padding included."""
    decode_batch_sizes: tuple[int, ...] | None = None
    """The sizes to which a decode batch is padded. None: powers of two."""
    prefill_lengths: tuple[int, ...] | None = None
    """The lengths to which a prefill chunk is padded. None: powers of two."""
    default_sequences: int = attrs.field(default=32, validator=checks.integer())
    """The sequences that run at once, unless the user chooses."""
    default_rows: int = attrs.field(default=2048, validator=checks.integer())
    """The rows in a step, unless the user chooses. The engine lowers both defaults if a model leaves little memory."""
    step_work: int | None = None
    """The multiply-adds of 16-bit weights that take about a second. The default chunk is cut to it, so that steps stay
    short. Narrower weights count for less."""
    ridge_rows: int = attrs.field(default=8, validator=checks.integer())
    """The rows whose arithmetic takes as long as reading the weights once. Speculation spends what a step leaves."""

    # Steps
    mixed_steps: bool = True
    """A step may hold any number of rows for each sequence. If not, a step is all decode or all prefill,
    and in a prefill step each sequence is padded to the same number of rows."""
    chunk_alignment: int = attrs.field(default=1, validator=checks.integer())
    """A prefill chunk starts at a position that is a multiple of this. It needs `mixed_steps=False`."""
    whole_page_writes: bool = False
    """A prefill may leave anything finite in the rest of a sequence's last page. A chunk must then start a page,
    so the block size divides `chunk_alignment`."""
    overlaps_steps: bool = False
    """Launches, replays and copies return before they have run, and a read of a "pinned" buffer waits only for the
    work that writes that buffer. The engine then submits each step while the one before it runs."""
    sampling_bytes_per_column: int = attrs.field(default=0, validator=checks.integer(0))
    """The device memory that `Sample` and `LogProbabilities` take as they run, for each column of the logits. The
    engine keeps that much free, or else samples on the host."""
    traces_prefill: bool = False
    """Prefill and mixed steps are traced too, unless the user chooses."""
    capture_anytime: bool = True
    """It can capture a trace at any time. If not, the engine runs each shape of the warm-up once, allocates every
    input, and captures, all before it serves. Other shapes are then launched."""

    def __attrs_post_init__(self) -> None:
        checks.require(self.chunk_alignment == 1 or not self.mixed_steps, "chunk_alignment needs mixed_steps=False")
        checks.require(
            self.max_prefill_sequences is None or not self.mixed_steps, "max_prefill_sequences needs mixed_steps=False"
        )
        checks.require("pinned" in self.memories or not self.overlaps_steps, 'overlaps_steps needs "pinned" memory')
        checks.require(
            self.default_block_size % self.block_size_multiple == 0,
            f"default_block_size {self.default_block_size} is not a multiple of {self.block_size_multiple}",
        )
        checks.require(
            not self.whole_page_writes or self.chunk_alignment % self.default_block_size == 0,
            f"whole_page_writes needs a chunk_alignment that default_block_size {self.default_block_size} divides",
        )

    def stores(self, format: QuantFormat) -> bool:
        """Whether `weight_formats` or `weight_features` covers a format."""
        return format in self.weight_formats or (format.feature in self.weight_features and format.group_size % 16 == 0)

    def stored_bytes(self, spec: BufferSpec) -> int:
        """What a buffer takes on each chip of the device, but for padding."""
        spec = spec.shard(self.tensor_parallel_size)
        bits = {Purpose.WEIGHT: self.weight_bits, Purpose.PAGED_KV: self.kv_bits}.get(spec.purpose)
        if spec.own_format is not None:
            bits = self.own_formats[spec.own_format]
        if bits is None or spec.quantization or spec.dtype == "int8":
            return spec.nbytes
        return math.ceil(math.prod(spec.shape) * bits / 8)

    def check_buffer(self, spec: BufferSpec, backend: str) -> None:
        """Raise `UnsupportedError` if `spec` is past a declared limit."""

        def among(setting: str, value: object, choices: tuple[object, ...]) -> None:
            if value not in choices:
                remedy = ", ".join(map(str, choices))
                raise UnsupportedError(f"{setting} {value} is not supported by {backend}: use one of {remedy}")

        among("memory", spec.memory, self.memories)
        if spec.shard_axis is not None and self.tensor_parallel_size == 1:
            raise UnsupportedError(f"{spec} has a shard_axis, and {backend} is open with a tensor_parallel_size of 1")
        spec.shard(self.tensor_parallel_size)  # It refuses unequal shards.
        if spec.own_format is not None and spec.own_format not in self.own_formats:
            declared = ", ".join(self.own_formats) or "none"
            raise UnsupportedError(f"own_format {spec.own_format} is not supported by {backend}, which has {declared}")
        if spec.purpose in (Purpose.WEIGHT, Purpose.EMBEDDING) and spec.quantization is None:
            among("weight dtype", spec.dtype, self.weight_dtypes)
        if spec.purpose is Purpose.PAGED_KV:
            _, _, block_size, head_size = spec.shape
            among("KV cache memory", spec.memory, self.kv_memories or self.memories)
            among("KV cache dtype", spec.dtype, self.kv_dtypes)
            among("head size", head_size, self.head_sizes or (head_size,))
            if block_size % self.block_size_multiple or (self.whole_page_writes and self.chunk_alignment % block_size):
                raise UnsupportedError(
                    f"block_size {block_size} is not supported by {backend}: "
                    f"use a multiple of {self.block_size_multiple}"
                    + f" that divides {self.chunk_alignment}"
                    * self.whole_page_writes
                )
        if self.max_buffer_bytes is not None and self.stored_bytes(spec) > self.max_buffer_bytes:
            raise UnsupportedError(
                f"{spec} takes {self.stored_bytes(spec):,} bytes, and {backend} allows a buffer at most "
                f"{self.max_buffer_bytes:,} (max_buffer_bytes)"
            )


@attrs.frozen(kw_only=True)
class Peaks:
    """A device's measured limits, which a benchmark compares its figures with."""

    read_bytes_per_second: float
    """The bandwidth of reading the device's memory."""
    flops: float
    """The floating-point operations in a second. A multiply-add counts as two."""
