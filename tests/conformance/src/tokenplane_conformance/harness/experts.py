"""Mixtures of experts whose routers choose clearly at the declared precision."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tokenplane import Array, Buffer, Purpose, QuantFormat, kernels
from tokenplane_conformance.harness.quantized import random_weight, scaled
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.oracle.estimate import computed
from tokenplane_conformance.oracle.routing import Choice, route

_DRAWS = 200
_GAPS = (0.0, 0.25, 0.5, 1.0, 2.0)
"""How far the chosen experts' logits are moved from the others, in one draw after another."""


def choice_for(rig: Rig, routing: kernels.Routing, logits: Array) -> Choice:
    """What the rows choose, once their logits are rounded into the routing's buffer."""
    stored = logits.astype(routing.logits.spec.numpy_dtype).astype(np.float64)
    constants = rig.snapshot([buffer for buffer in (routing.choice_bias, routing.scales) if buffer is not None])
    with np.errstate(all="ignore"):
        return route(routing, stored, np.zeros(stored.shape), constants, rig.precision)


def clear_logits(rig: Rig, routing: kernels.Routing, draw: Callable[[int], Array] | None = None) -> Array:
    """Random logits with no near-tie. `draw` gives so many rows to start from, and by default normal values."""
    logits = np.zeros(routing.logits.shape)
    unclear = np.arange(len(logits))
    for attempt in range(_DRAWS):
        drawn = draw(len(unclear)) if draw else rig.normal(len(unclear), logits.shape[1])
        if gap := _GAPS[attempt % len(_GAPS)]:
            drawn = drawn - gap * ~choice_for(rig, routing, drawn).is_chosen
        logits[unclear] = drawn
        unclear = unclear[~choice_for(rig, routing, drawn).is_clear]
        if not len(unclear):
            return logits
    raise AssertionError("the test draws no logits with a clear choice, which is no fault of the backend")


def random_routing(
    rig: Rig, rows: int, experts: int, *, choice_bias: bool = False, scales: bool = False, **fields: Any
) -> kernels.Routing:
    """Its logits are still to be written. The bias is about as large as the differences between scores."""
    bias_size = 0.2 if fields.get("scoring") == "sigmoid" else 1 / experts

    def constant(data: Array) -> Buffer:
        return rig.buffer(data, Purpose.CONSTANT, "float32")  # As the engine stores these, on any device.

    return kernels.Routing(
        logits=rig.buffer(np.zeros((rows, experts)), name="logits"),
        choice_bias=constant(rig.normal(experts, scale=bias_size)) if choice_bias else None,
        scales=constant(rig.rng.uniform(0.5, 3, experts) * rig.rng.choice([1, 1, -1], experts)) if scales else None,
        **fields,
    )


def random_matrices(
    rig: Rig, outputs: int, inputs: int, storage: str | QuantFormat | None = None, shard_axis: int | None = None
) -> Buffer:
    """A weight in a dtype or a quantised format, whose outputs are about as large as its inputs."""
    if not isinstance(storage, QuantFormat):
        return rig.weight(rig.normal(outputs, inputs, scale=inputs**-0.5), storage, shard_axis)
    weight = scaled(random_weight(rig, storage, outputs, inputs // storage.block_size), 2 * inputs**-0.5)
    return rig.weight(weight, shard_axis=shard_axis)


def mixture(
    rig: Rig,
    routing: kernels.Routing,
    width: int = 64,
    inner: int = 32,
    *,
    held: range | None = None,
    gated: bool = True,
    biases: tuple[str, ...] = (),
    storage: str | QuantFormat | None = None,
    down_storage: str | QuantFormat | None = None,
    shard_axis: int | None = None,
    **fields: Any,
) -> kernels.Experts:
    """A kernel with random inputs, logits and weights. `biases` names the matrices that have one."""
    rows, experts = routing.logits.shape
    held = held or range(experts)
    rig.write(routing.logits, clear_logits(rig, routing))
    for name in biases:
        fields[f"{name}_bias"] = rig.constant(rig.normal(len(held) * (width if name == "down" else inner)))
    return kernels.Experts(
        x=rig.buffer(rig.normal(rows, width), name="x"),
        routing=routing,
        gate=random_matrices(rig, len(held) * inner, width, storage, shard_axis) if gated else None,
        up=random_matrices(rig, len(held) * inner, width, storage, shard_axis),
        down=random_matrices(rig, len(held) * width, inner, down_storage or storage, shard_axis),
        first_expert=held.start,
        out=rig.output(rows, width),
        **fields,
    )


def showing_the_routing(
    rig: Rig, routing: kernels.Routing, held: range | None = None, shard_axis: int | None = None
) -> kernels.Experts:
    """A kernel in which expert e gives 1 in column e and 0 elsewhere, so that its output is the routing's weights.

    The logits are left as they are.
    """
    (rows, experts), inner = routing.logits.shape, 32
    held, width = held or range(experts), experts + -experts % 32
    x, up, down = np.zeros((rows, width)), np.zeros((len(held), inner, width)), np.zeros((len(held), width, inner))
    x[:, 0] = up[:, 0, 0] = down[np.arange(len(held)), np.array(held), 0] = 1
    first = rig.weight(up.reshape(-1, width), shard_axis=shard_axis)
    return kernels.Experts(
        x=rig.buffer(x, name="x"),
        routing=routing,
        gate=rig.weight(rig.contents(first), shard_axis=shard_axis),
        up=first,
        down=rig.weight(down.reshape(-1, inner), shard_axis=shard_axis),
        function="relu",
        first_expert=held.start,
        out=rig.output(rows, width),
    )


def run_with_exact_experts(rig: Rig, kernel: kernels.Experts) -> None:
    """Run a kernel whose MLPs need no rounding in any dtype, and allow only the error of the routing's weights.

    With 16-bit sums, the usual bound on two products in a row is as large as their result. Each element of the output
    must come from one expert.
    """
    choice = choice_for(rig, kernel.routing, rig.contents(kernel.routing.logits))
    assert choice.is_clear.all(), "the test's logits hold a near-tie"
    shares = choice.slack[choice.is_chosen] / np.abs(choice.weights[choice.is_chosen])
    relative = shares.reshape(len(choice.slack), -1).max(axis=1, keepdims=True) + 4 * rig.precision.stored
    expected = rig.expected(kernel)[kernel.out].value
    rig.run(kernel)
    rule = f"Experts gives each chosen expert its weight, at the declared precision ({rig.precision})"
    computed(kernel.out, expected, relative * np.abs(expected)).check(rig.contents(kernel.out), rule, kernel.out)
