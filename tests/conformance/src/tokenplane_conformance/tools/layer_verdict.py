"""Decides, from the outputs of the engine's layers and of transformers', where a family first goes wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

import attrs
import numpy as np

from tokenplane import Array
from tokenplane_conformance.tools.comparison import Comparison
from tokenplane_conformance.tools.layer_outputs import LayerOutputs
from tokenplane_conformance.tools.router_ties import Routes

_GROSS = 0.1
"""A module's relative error that only another scale or order explains, if the layer around it agrees."""
_POSITIONS_SHOWN = 6


@attrs.frozen(eq=False)
class Difference:
    """How far one of the engine's values is from transformers'. Both are [positions, width]."""

    ours: Array
    theirs: Array
    allowed: float
    source: Array | None = None
    """The input, if these are a layer's outputs. Rounding errors grow with it, even where the layer cancels it."""
    ignored: Sequence[int] = ()
    """The positions that do not count."""

    @cached_property
    def errors(self) -> Array:
        """For each position, the length of the difference over the length of transformers' row."""
        if self.ours.shape != self.theirs.shape:
            return np.full(len(self.ours), np.inf)
        sizes = _lengths(self.theirs)
        if self.source is not None:
            sizes = np.maximum(sizes, _lengths(self.source))
        with np.errstate(all="ignore"):
            errors = _lengths(self.ours - self.theirs) / np.maximum(sizes, np.finfo(np.float32).tiny)
        errors[list(self.ignored)] = 0
        return np.where(np.isnan(errors), np.inf, errors)

    @property
    def positions(self) -> list[int]:
        """The positions at which the error is more than is allowed."""
        return [int(position) for position in np.flatnonzero(self.errors > self.allowed)]

    @property
    def factor(self) -> float | None:
        """The number by which ours is theirs times at every position, if there is one."""
        if self.ours.shape != self.theirs.shape:
            return None
        with np.errstate(all="ignore"):
            factor = float(np.median(np.einsum("ij,ij->i", self.ours, self.theirs) / _lengths(self.theirs) ** 2))
        return None if self.scaled(factor).positions else factor

    def scaled(self, factor: float) -> Difference:
        return attrs.evolve(self, theirs=factor * self.theirs)

    def __str__(self) -> str:
        if self.ours.shape != self.theirs.shape:
            return f"differs in its width: {self.ours.shape[1]}, and {self.theirs.shape[1]} in transformers"
        if not self.positions:
            return f"agrees within {self.errors.max():.1e}" if self.errors.any() else "agrees exactly"
        where = f"{len(self.positions)} of {len(self.errors)} positions, first at {self.positions[0]}"
        text = f"differs by up to {self.errors.max():.1e} at {where}"
        if not np.isfinite(self.ours).all():
            return f"{text}: it is not finite"
        factor = self.factor
        return text if factor is None else f"{text}: it is {factor:.5g} times transformers' value"


@attrs.frozen(kw_only=True)
class _Layer:
    output: Difference
    modules: Mapping[str, Difference]
    tie_note: str | None


def judge_layers(ours: LayerOutputs, theirs: LayerOutputs, routes: Mapping[str, Routes], allowed: float) -> Comparison:
    """Give a line for each stage of the model, and name the first that differs."""
    lines: list[str] = []
    divergences: list[str] = []

    def report(stage: str, output: Difference, modules: Mapping[str, Difference] | None = None) -> None:
        lines.append(f"{stage:12}{output}")
        if output.positions:
            divergences.append(_describe_divergence(stage, output, modules or {}))

    report("embedding", Difference(ours.embedding, theirs.embedding, allowed))

    layers = [
        _compare_layer(ours, theirs, index, routes.get(f"layers.{index}"), allowed) for index in range(len(ours.layers))
    ]
    conventions = _conventions(layers)
    for index, layer in enumerate(layers):
        modules = {}
        for name, module in layer.modules.items():
            if (factor := conventions.get(name, 1.0)) is not None:
                modules[name] = module.scaled(factor)
        report(f"layer {index}", layer.output, modules)
        if layer.tie_note:
            lines.append(f"{'':12}{layer.tie_note}")

    final_norm = Difference(ours.final_norm, theirs.final_norm, allowed)
    logits = Difference(ours.logits, theirs.logits, allowed)
    if final_norm.positions and not logits.positions:  # As when the logits' scale is applied before the LM head.
        lines.append(f"{'final norm':12}is not the same, but the LM head makes up for it")
    else:
        report("final norm", final_norm)
    report("logits", logits)
    return Comparison(lines=lines, divergence=divergences[0] if divergences else None)


def _compare_layer(
    ours: LayerOutputs, theirs: LayerOutputs, index: int, routes: Routes | None, allowed: float
) -> _Layer:
    """Compare one layer and its modules, but for the positions at which its router has a near-tie."""
    source = ours.layers[index - 1] if index else ours.embedding
    output = Difference(ours.layers[index], theirs.layers[index], allowed, source)
    ties: list[int] = []
    tie_note = None
    # A tie is rare, so none counts unless most of the positions agree.
    if routes and len(output.positions) <= len(source) // 2:
        margins = routes.margins[-len(source) :]  # Any rows before those were computed again.
        ties = [at for at in output.positions if margins[at] <= allowed and np.isfinite(output.errors[at])]
        tie_note = _describe_ties(ties, margins) if ties else None
    modules = {
        name: Difference(rows, theirs.modules[index][name], allowed, ignored=ties)
        for name, rows in ours.modules[index].items()
        if name in theirs.modules[index]
    }
    return _Layer(output=attrs.evolve(output, ignored=ties), modules=modules, tie_note=tie_note)


def _conventions(layers: Sequence[_Layer]) -> dict[str, float | None]:
    """Find the modules that differ even in layers that agree, because the family moves some work into or out of them.

    Return the factor by which each differs, or None for one that cannot be compared at all.
    """
    conventions: dict[str, float | None] = {}
    for layer in layers:
        if layer.output.positions:
            continue
        for name, module in layer.modules.items():
            if name not in conventions and np.median(module.errors) > _GROSS + module.allowed:
                conventions[name] = module.factor
    return conventions


def _describe_divergence(stage: str, output: Difference, modules: Mapping[str, Difference]) -> str:
    suspect = next((name for name, module in modules.items() if module.positions), None)
    lines = [f"First divergence: {stage}, in {suspect}" if suspect else f"First divergence: {stage}"]
    lines += [f"  {name} {module}" for name, module in modules.items()]
    return "\n".join([*lines, f"  its output {output}"])


def _describe_ties(positions: Sequence[int], margins: Array) -> str:
    shown = ", ".join(map(str, positions[:_POSITIONS_SHOWN]))
    if len(positions) > _POSITIONS_SHOWN:
        shown += f" and {len(positions) - _POSITIONS_SHOWN} more"
    noun = "position" if len(positions) == 1 else "positions"
    return (
        f"but for {noun} {shown}, where the router has a near-tie: "
        f"an error of {margins[list(positions)].max():.1e} in its logits chooses other experts"
    )


def _lengths(rows: Array) -> Array:
    lengths: Array = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    return lengths
