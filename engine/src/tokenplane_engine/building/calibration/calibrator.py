"""Takes sample text through a model stage by stage, both unquantised and as it is being rounded."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from tokenplane import Array, QuantFormat, QuantizedArray, kernels, quantize
from tokenplane_engine.building.calibration.experts import round_experts
from tokenplane_engine.building.calibration.rounding import Rounder
from tokenplane_engine.building.calibration.stage_runner import Rows, StageRunner
from tokenplane_engine.building.calibration.stages import Stage, cut_into_stages, residual_of
from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD, Weight
from tokenplane_engine.graph.recording import LOGITS, StepInput


class Calibrator:
    """Rounds one model's matrices."""

    def __init__(
        self, runner: StageRunner, tensors: Mapping[str, Weight], formats: Mapping[str, QuantFormat], folder: Path
    ) -> None:
        """`formats` has the matrices to round. The results are kept in `folder`, and not in memory."""
        self.tensors = dict(tensors)
        """The model's tensors, with those that are rounded so far in the place of the exact ones."""
        self.stages = cut_into_stages(runner.model.graph, formats)
        self._runner = runner
        self._exact_tensors = tensors
        self._formats = formats
        self._folder = folder

    def round_matrices(self, tokens: Array, on_stage: Callable[[Stage], None]) -> None:
        """Round the matrices of every stage, with `tokens` of [windows, window] as the sample."""
        self._round_tables()
        exact: Rows = {StepInput.TOKENS: tokens.ravel()}
        rounded = exact
        for stage in self.stages:
            if stage.matrices:
                self._round(stage, exact, rounded)
            if stage is not self.stages[-1]:
                exact = self._advance(stage, self._exact_tensors, exact)
                rounded = self._advance(stage, self.tensors, rounded)
            on_stage(stage)

    def divergence(self, tokens: Array, on_stage: Callable[[Stage], None]) -> float:
        """Return the mean KL divergence of the rounded model's predictions from the exact one's, in nats."""
        exact: Rows = {StepInput.TOKENS: tokens.ravel()}
        rounded = exact
        *earlier, last = self.stages
        for stage in earlier:
            exact = self._advance(stage, self._exact_tensors, exact)
            rounded = self._advance(stage, self.tensors, rounded)
            on_stage(stage)
        logits = self._runner.model.graph.outputs[LOGITS]
        exact_steps = self._runner.steps(last.nodes, self._exact_tensors, exact, [logits])
        rounded_steps = self._runner.steps(last.nodes, self.tensors, rounded, [logits])
        total = 0.0
        for exact_step, rounded_step in zip(exact_steps, rounded_steps, strict=True):
            for exact_row, rounded_row in zip(exact_step[logits], rounded_step[logits], strict=True):
                truth, found = _log_softmax(exact_row), _log_softmax(rounded_row)
                total += float(np.exp(truth) @ (truth - found))
        on_stage(last)
        return total / tokens.size

    def _round_tables(self) -> None:
        """Round the matrices that are only looked up. They have no inputs to go by, so they round to nearest."""
        multiplied = {self._exact_tensors[name] for stage in self.stages for name in stage.matrices}
        for name, format in self._formats.items():
            if self._exact_tensors[name] not in multiplied:
                self._keep(name, quantize(self._exact_tensors[name].load(), format))

    def _advance(self, stage: Stage, tensors: Mapping[str, Weight], rows: Rows) -> Rows:
        """Run a stage, and return all that the later ones need."""
        kept = {value: array for value, array in rows.items() if value is StepInput.TOKENS or value in stage.live}
        kept.update(self._runner.run(stage.nodes, tensors, rows, stage.live).items())
        return kept

    def _round(self, stage: Stage, exact: Rows, rounded: Rows) -> None:
        first, tensors = stage.nodes[0], self._exact_tensors
        if first.kernel is kernels.Experts:
            for name, matrix in round_experts(self._runner, first, tensors, self._formats, exact, rounded).items():
                self._keep(name, matrix)
            return
        x = first.operands["x"]
        if HEAD in stage.matrices and tensors[HEAD] is tensors[EMBEDDING]:
            # It is also the embedding, so it is not moved to make up for the layers' errors.
            self._keep(HEAD, Rounder(rounded[x]).round(tensors[HEAD].load(), self._formats[HEAD]))
            self.tensors[EMBEDDING] = self.tensors[HEAD]
            return
        residual = residual_of(stage)
        rounder = Rounder(rounded[x], exact[x])
        for name in stage.matrices:
            residual_error = None
            if residual is not None and name == first.operands["weight"].name:
                residual_error = exact[residual] - rounded[residual]
            self._keep(name, rounder.round(tensors[name].load(), self._formats[name], residual_error))

    def _keep(self, name: str, matrix: QuantizedArray) -> None:
        """Move a rounded matrix to the disk, and put it in the place of the exact one."""
        path, format = self._folder / f"{name}.npz", matrix.format
        np.savez(path, values=matrix.values, scales=matrix.scales)

        def load() -> QuantizedArray:
            with np.load(path) as arrays:
                return QuantizedArray(format=format, values=arrays["values"], scales=arrays["scales"])

        self.tensors[name] = Weight.quantized(format, matrix.shape, load)


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - float(logits.max())
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
