"""The smallest, usual and largest shape of each of an engine's inputs, in prefill and in decode."""

from typing import Any, NamedTuple

import attrs

from tokenplane import Purpose, WarmupConfig
from tokenplane_engine.checkpoints.builder_config import BuilderConfig
from tokenplane_engine.models.description import DecoderDescription

Dims = tuple[int, ...]


class Span(NamedTuple):
    min: Dims
    opt: Dims
    max: Dims

    def each(self, *more: int) -> "Span":
        """Return the same span with further axes of fixed sizes."""
        return Span(*((*dims, *more) for dims in self))


@attrs.frozen(kw_only=True)
class Profiles:
    context: dict[str, Span]
    generation: dict[str, Span]

    @property
    def batch(self) -> int:
        return self.context["context_lengths"].max[0]

    @property
    def input_length(self) -> int:
        return self.context["tokens"].max[1]

    @property
    def capacity(self) -> int:
        return self.context["kv_cache"].max[2]

    @property
    def tree_size(self) -> int:
        return self.generation["tokens"].max[1]

    @property
    def lora_rank(self) -> int:
        return self.context["lora_rank"].max[0] if "lora_rank" in self.context else 0

    def warmup(self) -> WarmupConfig:
        batches, lengths = (sorted(set(sizes)) for sizes in zip(*self.context["tokens"], strict=True))
        return WarmupConfig(prefill_seq_lens=lengths, prefill_batch_sizes=batches, include_decode_top_k=True)

    def to_dict(self) -> dict[str, Any]:
        both = {"context": self.context, "generation": self.generation}
        return {phase: {name: span._asdict() for name, span in spans.items()} for phase, spans in both.items()}


def make_profiles(builder: BuilderConfig, model: DecoderDescription, target_features: int | None = None) -> Profiles:
    """`target_features` is how many features an EAGLE draft takes from its target model for each token."""
    batch, capacity, hidden = builder.max_batch_size, builder.max_kv_cache_capacity, model.hidden_size
    sequences, rank = Span((1,), (batch,), (batch,)), builder.max_lora_rank
    has_role = builder.eagle_base or builder.eagle_draft
    tree = 1
    if has_role:
        tree = builder.max_verify_tree_size if builder.eagle_base else builder.max_draft_tree_size

    def fixed(*dims: int) -> Span:
        return Span(dims, dims, dims)

    def profile(length: int) -> dict[str, Span]:
        tokens = Span((1, 1), (batch, max(1, length // 2)), (batch, length))
        spans = {"context_lengths": sequences, "kv_start_index": sequences}
        if model.rotary_size:
            spans["rotary_table"] = fixed(capacity, model.rotary_size)
        spans |= {"tokens": tokens, "embeddings": tokens.each(hidden), "last_token_index": sequences.each(1)}
        if has_role:
            spans |= {"positions": tokens, "tree_mask": Span(*((count, rows, rows) for count, rows in tokens))}
        if target_features:
            del spans["embeddings"]
            spans |= {"target_features": tokens.each(target_features), "draft_hidden": tokens.each(hidden)}
        spans |= {f"deepstack.{index}": tokens.each(hidden) for index in range(model.deepstack)}
        if builder.max_lm_heads:
            spans["lm_head"] = fixed(model.logits_size, hidden)
        if rank:
            spans["lora_rank"] = Span((0,), (rank // 2,), (rank,))
        heads, size = model.kv_caches[0].kv_heads, model.kv_caches[0].head_size
        spans["kv_cache"] = Span((1, heads, 0, size), *[(batch, heads, capacity, size)] * 2)
        states = {state.purpose: sequences.each(*state.shape) for state in model.states}
        if states:
            spans |= {"recurrent_state": states[Purpose.RECURRENT_STATE], "conv_state": states[Purpose.CONV_STATE]}
        return spans

    return Profiles(context=profile(builder.max_input_len), generation=profile(tree))
