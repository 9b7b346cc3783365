"""Checks `LLM`'s settings before anything is loaded, and fills in their defaults for the device and the model."""

from collections.abc import Mapping
from typing import Any

import attrs

from tokenplane import (
    KV_DTYPES,
    Capabilities,
    InvalidInputError,
    LoraCacheConfig,
    PagedKVCacheConfig,
    TraceConfig,
    UnsupportedError,
    WarmupConfig,
    checks,
    kernels,
)
from tokenplane_engine.checkpoints.builder_config import MAX_BATCH_SIZE, MAX_LM_HEADS
from tokenplane_engine.graph.compiler import Labels
from tokenplane_engine.runtime.profiles import Profiles
from tokenplane_engine.speculation.config import SpeculativeConfig, read_speculative

MAX_NUM_BATCHED_TOKENS = 1 << 17
MODEST_SEQUENCES, MODEST_ROWS = 32, 2048
"""A device's larger defaults are lowered towards these, if a model leaves too little memory for them."""

_positive = checks.integer(optional=True)


def rebuild_with(key: str, value: object) -> str:
    """Return the remedy, for an error message, when a setting is outside an engine folder's profiles."""
    return f"build it again with --{key.replace('_', '-')} {value}"


def _instance(kind: type) -> checks.Validator:
    return checks.rule(lambda value: isinstance(value, kind), f"a {kind.__name__}", optional=True)


def _picture_limit(_: object, __: object, limits: Any) -> None:
    """Check vLLM's form of the limit. Its users often turn videos off in it, which changes nothing here."""
    if limits is None:
        return
    is_counts = isinstance(limits, Mapping) and all(checks.is_integer(most) and most >= 0 for most in limits.values())
    checks.require(
        is_counts and all(kind == "image" or most == 0 for kind, most in limits.items()),
        f'limit_mm_per_prompt must be like {{"image": 8}}, not {limits!r:.60}',
    )


def _as_trace(value: Any) -> TraceConfig | None:
    return value if isinstance(value, TraceConfig | None) else TraceConfig(mode=value)


def _as_tiers(value: Any) -> tuple[LoraCacheConfig, ...]:
    if value is None:
        return ()
    tiers = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(tier, LoraCacheConfig) for tier in tiers):
        raise InvalidInputError(f"lora_cache must be a LoraCacheConfig, or one for each tier, not {value!r:.40}")
    on_device = [tier.memory_type == "device" for tier in tiers]
    checks.require(len(set(on_device)) == len(tiers), "lora_cache configures a tier twice")
    return tiers


@attrs.frozen(kw_only=True)
class Settings:
    """The validated keywords of `LLM`."""

    quantization: str | None = attrs.field(validator=checks.one_of(("int8", "int4"), optional=True))
    kv_cache_dtype: str | None = attrs.field(validator=checks.one_of(KV_DTYPES, optional=True))
    block_size: int | None = attrs.field(validator=checks.integer(1, 1 << 16, optional=True))
    num_blocks: int | None = attrs.field(validator=_positive)
    kv_cache_memory_bytes: int | None = attrs.field(validator=_positive)
    max_model_len: int | None = attrs.field(validator=checks.integer(2, optional=True))
    max_num_seqs: int | None = attrs.field(validator=checks.integer(1, MAX_BATCH_SIZE, optional=True))
    max_num_batched_tokens: int | None = attrs.field(validator=checks.integer(1, MAX_NUM_BATCHED_TOKENS, optional=True))
    enable_prefix_caching: bool = attrs.field(validator=checks.flag)
    kv_cache: PagedKVCacheConfig | None = attrs.field(validator=_instance(PagedKVCacheConfig))
    warmup: WarmupConfig | None = attrs.field(validator=_instance(WarmupConfig))
    trace: TraceConfig | None = attrs.field(converter=_as_trace)
    l2_policy: str | None = attrs.field(validator=checks.one_of(("none", "kv", "activations"), optional=True))
    max_lora_rank: int = attrs.field(validator=checks.integer(0, kernels.MAX_LORA_RANK))
    lora_cache: tuple[LoraCacheConfig, ...] = attrs.field(converter=_as_tiers)
    speculative: SpeculativeConfig | None = attrs.field(converter=read_speculative)
    max_lm_heads: int = attrs.field(validator=checks.integer(0, MAX_LM_HEADS))
    limit_mm_per_prompt: Mapping[str, int] | None = attrs.field(default=None, validator=_picture_limit)
    mm_processor_kwargs: Mapping[str, Any] | None = attrs.field(default=None, validator=_instance(Mapping))

    reads_weights: bool = True
    """False in the dry run of `tokenplane inspect`, which only allocates the weights' buffers."""

    # These are only set for an engine folder.
    profiles: Profiles | None = None
    labels: Labels = Labels.LAYERS
    stored_quantized: bool = False
    speculation_asked: bool = True
    """Whether the caller gave `speculative`. If not, it is the engine folder's draft, skipped where it cannot run."""
    length_asked: bool = True
    """Whether the caller gave `max_model_len`. If not, it is the engine folder's capacity, which a device may lower."""

    def __attrs_post_init__(self) -> None:
        if self.kv_cache_config().num_blocks and self.kv_cache_memory_bytes:
            raise InvalidInputError("num_blocks and kv_cache_memory_bytes both size the KV cache: give one")
        if self.max_num_seqs and self.max_num_batched_tokens and self.max_num_seqs > self.max_num_batched_tokens:
            raise InvalidInputError(
                f"max_num_seqs {self.max_num_seqs} is above max_num_batched_tokens {self.max_num_batched_tokens}: "
                "a step takes a token for each sequence"
            )

    @property
    def verified_rows(self) -> int:
        """The rows, draft tokens included, that one step must be able to verify."""
        tree = self.speculative.max_verify_tree_size if self.speculative else 1
        return max(tree, self.profiles.batch * self.profiles.tree_size) if self.profiles else tree

    def trace_config(self, capabilities: Capabilities) -> TraceConfig:
        """Return the steps to trace: those that the caller chose, or else the device's default."""
        return self.trace or TraceConfig(mode="all" if capabilities.traces_prefill else "decode_only")

    def default_warmup(self) -> WarmupConfig:
        """Return the warm-up that the caller gave, or else the engine folder's, or else the default."""
        if self.warmup:
            return self.warmup
        return self.profiles.warmup() if self.profiles else WarmupConfig()

    def kv_cache_config(self) -> PagedKVCacheConfig:
        """Return `kv_cache`, merged with the settings `block_size`, `num_blocks` and `kv_cache_dtype`."""
        config = self.kv_cache or PagedKVCacheConfig()
        given: dict[str, Any] = {
            "block_size": self.block_size,
            "num_blocks": self.num_blocks,
            "dtype": self.kv_cache_dtype,
        }
        for name, value in given.items():
            if value is not None and getattr(config, name) not in (None, value):
                raise InvalidInputError(
                    f"the KV cache's {name} is given twice, as {value} and, in kv_cache, {getattr(config, name)}"
                )
        return attrs.evolve(config, **{name: value for name, value in given.items() if value is not None})

    def context_length(self, model_limit: int) -> int:
        """Return the longest sequence allowed: `max_model_len`, or else the model's limit."""
        if self.max_model_len and self.max_model_len > model_limit:
            raise InvalidInputError(f"max_model_len {self.max_model_len} is above the model's limit of {model_limit}")
        return self.max_model_len or model_limit

    def check_quantization(self, capabilities: Capabilities, backend: str) -> None:
        """Refuse a quantization that would run on the fallback backend, if the device offers an alternative."""
        declared = {weight_format.feature for weight_format in capabilities.weight_formats}
        is_missing = self.quantization and self.quantization not in declared and not self.stored_quantized
        remedy = capabilities.quantization_remedy
        if is_missing and remedy:
            raise UnsupportedError(f"quantization {self.quantization} is not supported by {backend}: use {remedy}")

    def step_size(
        self, capabilities: Capabilities, backend: str, row_work: int, affordable: int, enough_rows: int = 512
    ) -> tuple[int, int]:
        """Return the most sequences and the most rows in a step.

        `row_work` is the multiply-adds of one row, and `affordable` is how many recurrent states fit in memory.
        On a device that states its `step_work`, more than `enough_rows` would only make a default step longer.
        """
        most_rows = capabilities.max_rows or MAX_NUM_BATCHED_TOKENS
        largest_decode_batch = max(capabilities.decode_batch_sizes or [most_rows])
        most_sequences = min(capabilities.max_sequences or MAX_BATCH_SIZE, largest_decode_batch, most_rows)
        for name, value, most in (
            ("max_num_seqs", self.max_num_seqs, most_sequences),
            ("max_num_batched_tokens", self.max_num_batched_tokens, most_rows),
        ):
            if value and value > most:
                raise UnsupportedError(f"{name} {value} is not supported by {backend}: use {most} or less")
        default_sequences = self.profiles.batch if self.profiles else min(capabilities.default_sequences, affordable)
        sequences = self.max_num_seqs or default_sequences
        rows = self.max_num_batched_tokens or min(self._default_rows(capabilities, row_work, enough_rows), most_rows)
        return min(sequences, most_sequences, rows), rows

    def usual_step(self, sequences: int, rows: int) -> tuple[int, int]:
        """Return the step that other memory is sized for: the largest, less what only the device's defaults add."""
        if not (self.max_num_seqs or self.profiles):
            sequences = min(sequences, MODEST_SEQUENCES)
        return sequences, rows if self.max_num_batched_tokens else min(rows, MODEST_ROWS)

    def _default_rows(self, capabilities: Capabilities, row_work: int, enough_rows: int) -> int:
        """Choose the rows in a step when `max_num_batched_tokens` is not given."""
        rows = capabilities.default_rows
        if capabilities.step_work:
            affordable_rows = max(64, capabilities.step_work // row_work)
            rows = min(enough_rows, 1 << (affordable_rows.bit_length() - 1))  # Round down to a power of two.
        if self.profiles:
            rows = min(rows, self.profiles.batch * self.profiles.input_length)
            rows = max(rows, self.profiles.batch * self.profiles.tree_size)
        shortest_prefill = min(capabilities.prefill_lengths or [capabilities.chunk_alignment])
        return max(rows, shortest_prefill, self.max_num_seqs or 1)
