"""Finds the rows at which a mixture of experts came close to choosing other experts, so that rounding may decide."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from tokenplane import Array, Device, hookimpl, kernels


class Routes(NamedTuple):
    """What one layer's router did. Each array has a row for each row that the layer ran."""

    logits: Array
    chosen: Array
    """The chosen experts' numbers, in rising order."""
    margins: Array
    """About the least error in the logits that changes the choice, as a share of the row's largest logit."""


class RouterWatcher:
    """An extension that reads the router's logits as each `Experts` kernel is launched. It sees no traced step."""

    contract_version = 2

    def __init__(self) -> None:
        self._steps: dict[str, list[Routes]] = defaultdict(list)

    def routes(self) -> dict[str, Routes]:
        """Return the routes of all the steps so far, by their layer, such as `layers.3`."""
        return {layer: Routes(*map(np.concatenate, zip(*steps, strict=True))) for layer, steps in self._steps.items()}

    @hookimpl
    def device_opened(self, device: Device) -> None:
        self._device = device

    @hookimpl(wrapper=True)
    def launch(self, kernel: kernels.Kernel) -> Generator[None, Any, Any]:
        self._watch(kernel)
        return (yield)

    @hookimpl(wrapper=True)
    def launch_fallback(self, kernel: kernels.Kernel) -> Generator[None, Any, Any]:
        self._watch(kernel)
        return (yield)

    def _watch(self, kernel: kernels.Kernel) -> None:
        # Experts that are split over several kernels share one routing, so the first kernel stands for all.
        if not isinstance(kernel, kernels.Experts) or kernel.first_expert:
            return
        routing, read = kernel.routing, self._device.read
        live = read(kernel.live)[0] if kernel.live else None
        logits = read(routing.logits)[:live].astype(np.float64)
        bias = read(routing.choice_bias).astype(np.float64) if routing.choice_bias else np.zeros(logits.shape[1])
        self._steps[kernel.label.rpartition(".")[0]].append(route(routing, logits, bias))


def first_tie(first: RouterWatcher, second: RouterWatcher, allowed: float) -> tuple[int, str] | None:
    """Return the row and the layer at which two runs first chose other experts, if that was a near-tie.

    It was one if the router's logits there differ by no more than `allowed`, as a share of the largest.
    """
    others = second.routes()
    partings = []
    for depth, (layer, one) in enumerate(first.routes().items()):
        if other := others.get(layer):
            rows = min(len(one.chosen), len(other.chosen))
            for row in np.flatnonzero((one.chosen[:rows] != other.chosen[:rows]).any(axis=1))[:1]:
                is_tie = np.abs(one.logits[row] - other.logits[row]).max() <= allowed * np.abs(one.logits[row]).max()
                partings.append((int(row), depth, layer, is_tie))
    if not partings:
        return None
    position, _, layer, is_tie = min(partings)
    return (position, layer) if is_tie else None


@np.errstate(all="ignore")
def route(routing: kernels.Routing, logits: Array, bias: Array) -> Routes:
    """Choose each row's experts, and measure by what margin. It is infinite if every expert is chosen."""
    if routing.scoring == "softmax":
        scores = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
        slopes = scores
    else:
        scores = 1 / (1 + np.exp(-logits))
        slopes = scores * (1 - scores)
    ranks = scores + bias

    group_margins = np.full(len(logits), np.inf)
    if routing.groups > 1:
        shape = (len(logits), routing.groups, logits.shape[1] // routing.groups)
        two_best = np.argsort(-ranks.reshape(shape), axis=2)[:, :, :2]
        group_ranks = np.take_along_axis(ranks.reshape(shape), two_best, axis=2).sum(axis=2)
        group_slopes = np.take_along_axis(slopes.reshape(shape), two_best, axis=2).sum(axis=2)
        groups, group_margins = _best(group_ranks, group_slopes, routing.top_groups)
        is_kept = np.zeros(group_ranks.shape, bool)
        np.put_along_axis(is_kept, groups, True, axis=1)
        ranks = np.where(is_kept.repeat(shape[2], axis=1), ranks, -np.inf)
    chosen, margins = _best(ranks, slopes, routing.top_k)
    return Routes(logits, np.sort(chosen, axis=1), np.minimum(margins, group_margins) / np.abs(logits).max(axis=1))


def _best(ranks: Array, slopes: Array, count: int) -> tuple[Array, Array]:
    """Return each row's `count` best columns, and the change of logits at which the last of them meets the next.

    `slopes` says how much each rank changes with its logits.
    """
    order = np.argsort(-ranks, axis=1, kind="stable")
    if count == ranks.shape[1]:
        return order, np.full(len(ranks), np.inf)
    pair = order[:, count - 1 : count + 1]
    last_in, first_out = np.take_along_axis(ranks, pair, axis=1).T
    margins = (last_in - first_out) / np.take_along_axis(slopes, pair, axis=1).sum(axis=1)
    return order[:, :count], np.where(last_in == first_out, 0.0, margins)
