"""Calibrates a model from start to end: finds the sample, rounds the matrices, and measures the result."""

from __future__ import annotations

import math
from pathlib import Path

import attrs
import numpy as np

from tokenplane import Array, Backend, Capabilities, open_device
from tokenplane_engine.building.calibration import own_text
from tokenplane_engine.building.calibration.calibrator import Calibrator
from tokenplane_engine.building.calibration.formats import choose_formats
from tokenplane_engine.building.calibration.progress import progress
from tokenplane_engine.building.calibration.sample_file import Passage, read_passages, sample_windows
from tokenplane_engine.building.calibration.stage_runner import StageRunner
from tokenplane_engine.building.calibration.stages import Stage
from tokenplane_engine.checkpoints.engine_folder import CalibrationReport
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.models.loading import ModelFiles, open_tokenizer
from tokenplane_engine.text.chat import ChatTemplate

_WINDOW = 512
_HELD_OUT_TOKENS = 2048
_WINDOWS_FOR_EACH_HELD_OUT = 8


@attrs.frozen(kw_only=True)
class Calibration:
    """What a build is to calibrate with."""

    quantization: str
    backend: str | type[Backend]
    file: Path | None
    """None if the model writes the text."""
    passages: list[Passage]

    @staticmethod
    def of(file: Path | None, quantization: str, backend: str | type[Backend]) -> Calibration:
        """Read the file, so that a bad one is refused before the model downloads."""
        passages = read_passages(file) if file else []
        return Calibration(quantization=quantization, backend=backend, file=file, passages=passages)

    def run(self, model: ModelFiles, folder: Path) -> tuple[dict[str, Weight], CalibrationReport]:
        """Return the model's tensors with its matrices rounded. Those are read from files in `folder`."""
        with open_device(self.backend) as device:  # It closes again, since writing text opens it too.
            window = _window(device.capabilities, model.description.max_length)
            backend = device.name if self.backend == "auto" else self.backend
        windows = self._windows(model, backend, window)
        sample, held_out = _hold_out(windows)
        formats = choose_formats(model.description.graph, model.tensors, self.quantization)

        def work(stage: Stage) -> int:
            return sum(math.prod(model.tensors[name].shape) for name in stage.matrices)

        with open_device(backend) as device:
            runner = StageRunner(device, model.description, window)
            calibrator = Calibrator(runner, model.tensors, formats, folder)
            total = sum(map(work, calibrator.stages))
            with progress("Calibrating", total) as advance:
                calibrator.round_matrices(sample, lambda stage: advance(work(stage)))
            with progress("Measuring", total) as advance:
                divergence = calibrator.divergence(held_out, lambda stage: advance(work(stage)))
        report = CalibrationReport(tokens=sample.size, held_out_tokens=held_out.size, kl_divergence=divergence)
        return calibrator.tensors, report

    def _windows(self, model: ModelFiles, backend: str | type[Backend], window: int) -> Array:
        """Return the text as [windows, window] of tokens."""
        if self.file is None:
            with progress("Writing text", own_text.WINDOWS * window) as advance:
                return own_text.write_windows(Path(model.folder), self.quantization, backend, window, advance)
        tokenizer = open_tokenizer(model.folder)
        return sample_windows(self.file, self.passages, tokenizer, ChatTemplate(model.folder, tokenizer), window)


def _window(capabilities: Capabilities, max_length: int) -> int:
    """Choose the length of the sequences. Each is one step of the device."""
    longest = min(_WINDOW, max_length, capabilities.max_rows or _WINDOW)
    return max((length for length in capabilities.prefill_lengths or () if length <= longest), default=longest)


def _hold_out(windows: Array) -> tuple[Array, Array]:
    """Divide windows into those to calibrate with, and a few from all over the text to measure with."""
    count = max(1, min(len(windows) // _WINDOWS_FOR_EACH_HELD_OUT, _HELD_OUT_TOKENS // windows.shape[1]))
    held = (2 * np.arange(count) + 1) * len(windows) // (2 * count)
    return np.delete(windows, held, axis=0), windows[held]
