"""Works out an engine folder's profiles: the smallest, usual and largest shape of each input."""

from typing import Any, NamedTuple

import attrs

from tokenplane import Purpose, WarmupConfig
from tokenplane_engine.checkpoints.builder_config import BuilderConfig
from tokenplane_engine.models.description import DecoderDescription

Dims = tuple[int, ...]


class Span(NamedTuple):
    """The smallest, usual (`opt`) and largest shape of one input."""

    min: Dims
    opt: Dims
    max: Dims

    def with_axes(self, *more: int) -> "Span":
        """Return the same span with further axes of fixed sizes."""
        return Span(*((*dims, *more) for dims in self))


@attrs.frozen(kw_only=True)
class Profiles:
    """The shapes of each input, in prefill (`context`) and in decode (`generation`)."""

    context: dict[str, Span]
    generation: dict[str, Span]

    @property
    def batch(self) -> int:
        """The most sequences in a step."""
        return self.context["context_lengths"].max[0]

    @property
    def input_length(self) -> int:
        """The most tokens of one sequence in a prefill."""
        return self.context["tokens"].max[1]

    @property
    def capacity(self) -> int:
        """The most tokens of one sequence in the KV cache."""
        return self.context["kv_cache"].max[2]

    @property
    def tree_size(self) -> int:
        """The most tokens of one sequence in a decode step. It is 1 without draft trees."""
        return self.generation["tokens"].max[1]

    @property
    def lora_rank(self) -> int:
        """The largest adapter rank. It is 0 if adapters are not taken."""
        return self.context["lora_rank"].max[0] if "lora_rank" in self.context else 0

    def warmup(self) -> WarmupConfig:
        """Return a warm-up of the smallest, usual and largest prefill shapes."""
        batches, lengths = (sorted(set(sizes)) for sizes in zip(*self.context["tokens"], strict=True))
        return WarmupConfig(prefill_seq_lens=lengths, prefill_batch_sizes=batches, include_decode_top_k=True)

    def to_dict(self) -> dict[str, Any]:
        """Return the profiles as plain data, for JSON."""
        phases = {"context": self.context, "generation": self.generation}
        return {phase: {name: span._asdict() for name, span in spans.items()} for phase, spans in phases.items()}


def make_profiles(builder: BuilderConfig, model: DecoderDescription, target_features: int | None = None) -> Profiles:
    """Return the profiles of a model that is built with `builder`.

    `target_features` is how many features an EAGLE draft takes from its target model for each token.
    """
    batch = builder.max_batch_size
    capacity = builder.max_kv_cache_capacity
    rank = builder.max_lora_rank
    hidden = model.hidden_size
    sequences = Span((1,), (batch,), (batch,))
    if builder.eagle_base:
        tree_size = builder.max_verify_tree_size
    elif builder.eagle_draft:
        tree_size = builder.max_draft_tree_size
    else:
        tree_size = 1

    def fixed(*dims: int) -> Span:
        return Span(dims, dims, dims)

    def profile(length: int) -> dict[str, Span]:
        """Return the shapes for steps with up to `length` tokens of each sequence."""
        tokens = Span((1, 1), (batch, max(1, length // 2)), (batch, length))
        spans = {"context_lengths": sequences, "kv_start_index": sequences}
        if model.rotary_size:
            spans["rotary_table"] = fixed(capacity, model.rotary_size)
        spans["tokens"] = tokens
        if not target_features:
            spans["embeddings"] = tokens.with_axes(hidden)
        spans["last_token_index"] = sequences.with_axes(1)
        if builder.eagle_base or builder.eagle_draft:
            spans["positions"] = tokens
            spans["tree_mask"] = Span(*((count, rows, rows) for count, rows in tokens))
        if target_features:
            spans["target_features"] = tokens.with_axes(target_features)
            spans["draft_hidden"] = tokens.with_axes(hidden)
        for index in range(model.deepstack):
            spans[f"deepstack.{index}"] = tokens.with_axes(hidden)
        if builder.max_lm_heads:
            spans["lm_head"] = fixed(model.logits_size, hidden)
        if rank:
            spans["lora_rank"] = Span((0,), (rank // 2,), (rank,))
        cache = model.kv_caches[0]
        full_cache = (batch, cache.kv_heads, capacity, cache.head_size)
        spans["kv_cache"] = Span((1, cache.kv_heads, 0, cache.head_size), full_cache, full_cache)
        states = {state.purpose: sequences.with_axes(*state.shape) for state in model.states}
        if states:
            spans["recurrent_state"] = states[Purpose.RECURRENT_STATE]
            spans["conv_state"] = states[Purpose.CONV_STATE]
        return spans

    return Profiles(context=profile(builder.max_input_len), generation=profile(tree_size))
