"""Mixtures of experts, at any shape. Only the experts that some row chooses are written, so the others may be huge."""

import math
from functools import partial

import attrs
import numpy as np

from tokenplane import FORMAT_FEATURES, Array, Buffer, Purpose, kernels
from tokenplane_conformance.envelope import ranges
from tokenplane_conformance.envelope.contents import (
    edge_rows,
    narrowest_first,
    noise,
    rows_to_reach,
    sparse_noise,
    summed_rows,
)
from tokenplane_conformance.envelope.kernel_run import Staged
from tokenplane_conformance.envelope.projections import PREFILL_ROWS, declared_format
from tokenplane_conformance.envelope.row_kernels import live_rows
from tokenplane_conformance.envelope.sampling import row_subject
from tokenplane_conformance.envelope.subject import Dimension, Shape, Subject
from tokenplane_conformance.harness.experts import choice_for, clear_logits, random_matrices, random_routing
from tokenplane_conformance.harness.formats import for_row, with_orders
from tokenplane_conformance.harness.rig import Rig

_FORMS = ("biases", "plain", "clamped", "no_gate")
_FAR_BELOW = -12.0  # The logit of an expert that no row is to choose.
_MOST_EXPERTS_FOR_AN_OFFSET = 1 << 13


def _routing(rig: Rig, shape: Shape, experts: int) -> tuple[kernels.Routing, Array]:
    """The routing, and the experts that some row chooses. The last expert is every row's favourite."""
    top_k, groups = shape["top_k"], shape["groups"]
    routing = random_routing(
        rig,
        shape["rows"],
        experts,
        top_k=top_k,
        groups=groups,
        top_groups=max(1, groups - 1),
        scoring=shape.choose("scoring", ["sigmoid", "softmax"]),
        choice_bias=shape.choose("choice_bias", [True, False]),
        scales=shape.choose("scales", [True, False]),
    )
    candidates = _candidates(experts, top_k, groups)
    if routing.choice_bias is not None:  # A candidate whose bias is lost falls behind all the others.
        above_any_score = 1 if routing.scoring == "sigmoid" else 2 / len(candidates)
        bias = np.ones(experts)
        if groups > 1:  # The first group then loses by a margin that any precision keeps.
            bias[: experts // groups] = -4
        bias[candidates] = 1.5
        rig.write(routing.choice_bias, bias * above_any_score)

    def draw(rows: int) -> Array:
        logits = np.full((rows, experts), _FAR_BELOW)
        logits[:, candidates] = rig.rng.uniform(1, 1.375, (rows, len(candidates)))
        logits[:, -1] = 1.5
        if groups > 1:  # It would be chosen, if its group were kept.
            logits[:, 0] = 1.5
        return logits

    rig.write(routing.logits, logits := clear_logits(rig, routing, draw))
    return routing, np.flatnonzero(choice_for(rig, routing, logits).is_chosen.any(axis=0))


def _candidates(experts: int, top_k: int, groups: int) -> Array:
    """The few experts with high logits. Each group has two or more, but for the first, which is to be dropped."""
    if groups == 1:
        return edge_rows(experts, top_k + 1)
    size = experts // groups
    ends = np.arange(2 * size, experts + 1, size)
    return np.unique([0, *(size + edge_rows(experts - size, top_k + 1)), *(ends - 1), *(ends - 2)])


def experts(feature: str | None, rig: Rig, shape: Shape) -> Staged:
    format = declared_format(rig, shape, feature) if feature else None
    multiple = for_row(rig, format, 1)[0].block_size if format else 1
    width, inner = (math.ceil(shape[name] / multiple) * multiple for name in ("width", "inner"))
    offset, first, groups = shape.sizes.get("offset", 0), shape["first_expert"], shape["groups"]
    inner = max(inner, offset // (_MOST_EXPERTS_FOR_AN_OFFSET * width))
    least = max(shape["experts"], rows_to_reach(offset, width, inner), 2 * shape["top_k"])
    total = max(2, math.ceil((first + least) / groups)) * groups
    held = total - first
    routing, used = _routing(rig, shape, total)
    form = shape.choose("form", _FORMS)

    def matrices(name: str, outputs: int, inputs: int) -> Buffer:
        if format:
            return random_matrices(rig, held * outputs, inputs, with_orders(for_row(rig, format, inputs)[0], held))
        dtype = shape.choose("dtype", narrowest_first(rig.capabilities.weight_dtypes))
        own = np.append(used[used >= first] - first, held - 1)
        written = (own[:, None] * outputs + np.arange(outputs)).ravel()
        size, scale = (held * outputs, inputs), min(inputs, 64) ** -0.5
        return sparse_noise(rig, size, written, Purpose.WEIGHT, dtype, name=name, scale=scale)

    def bias(outputs: int) -> Buffer | None:
        has_biases = form in ("biases", "clamped") and not offset
        return rig.constant(noise(rig, held * outputs)) if has_biases else None

    kernel = kernels.Experts(
        x=rig.buffer(summed_rows(rig, shape["rows"], width), name="x"),
        routing=routing,
        gate=None if form == "no_gate" else matrices("gate", inner, width),
        up=matrices("up", inner, width),
        down=matrices("down", width, inner),
        function="relu2" if form == "no_gate" else "silu",
        clamp=kernels.ClampedGate(limit=2.0, alpha=1.702) if form == "clamped" else None,
        gate_bias=bias(inner),
        up_bias=bias(inner),
        down_bias=bias(width),
        first_expert=first,
        out=rig.output(shape["rows"], width),
        live=live_rows(rig, shape),
    )
    return Staged(kernel)


_DIMENSIONS = {
    "rows": Dimension(ranges.ROWS, 1),
    "width": Dimension(ranges.EXPERT_WIDTH, 32),
    "inner": Dimension(ranges.EXPERT_WIDTH, 32),
    "experts": Dimension(ranges.EXPERTS, 4),
    "top_k": Dimension(ranges.CHOSEN_EXPERTS, 2),
    "groups": Dimension(ranges.EXPERT_GROUPS, 1),
    "first_expert": Dimension(ranges.EXPERTS, 0),
}
_REAL_STEPS = [
    {"rows": 72, "experts": 32, "top_k": 8, "width": 1024, "inner": 512},  # Granite
    {"rows": 40, "experts": 256, "top_k": 8, "groups": 8, "width": 7168, "inner": 32},  # DeepSeek-V3, but narrow
    {"rows": 40, "experts": 512, "top_k": 22, "width": 32, "inner": 2688},  # Nemotron-3, but narrow
]
_FEW_EXPERTS = attrs.evolve(ranges.EXPERTS, largest=ranges.EXPERTS.small)
"""For the feature sets with supergroups, in which each side of the smallest expert has 256 weights."""
_QUANTIZED_STEP = {"rows": 72, "experts": 32, "top_k": 8, "width": 256, "inner": 128}


def _subjects(feature: str | None) -> list[Subject]:
    name, sizes = f"Experts_{feature}" if feature else "Experts", ["width", "inner"]
    if feature:  # A quantised weight is written whole, so it cannot be huge and mostly untouched.
        count = _FEW_EXPERTS if feature in ("affine", "codebook") else ranges.EXPERTS
        decode = {**_DIMENSIONS, "experts": Dimension(count, 2), "top_k": Dimension(ranges.CHOSEN_EXPERTS, 1)}
        in_decode, in_prefill, real_steps = sizes, sizes, [_QUANTIZED_STEP]
        if feature == "reordered":  # Each expert has an order of its own.
            in_decode = [*sizes, "experts"]
    else:
        decode = {**_DIMENSIONS, "offset": Dimension(ranges.WEIGHT_OFFSET, 0)}
        in_decode, in_prefill, real_steps = list(decode), [*sizes, "experts", "top_k", "offset"], _REAL_STEPS
    prefill = {**decode, "rows": Dimension(ranges.ROWS, PREFILL_ROWS)}
    make = partial(row_subject, stage=partial(experts, feature), feature="experts")
    return [
        make(name, dimensions=decode, swept=in_decode, real_steps=real_steps),
        make(f"{name}_prefill", dimensions=prefill, swept=in_prefill),
    ]


SUBJECTS = [subject for feature in (None, *FORMAT_FEATURES) for subject in _subjects(feature)]
