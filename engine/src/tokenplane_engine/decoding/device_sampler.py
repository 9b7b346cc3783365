"""Launches the kernels that turn a step's logits into tokens and log-probabilities."""

from collections.abc import Container, Iterable
from contextlib import suppress
from typing import Any

import attrs
import numpy as np

from tokenplane import Device, OutOfMemoryError, Purpose, kernels
from tokenplane_engine.decoding.edit_tables import EditTables, Fields, table_bytes
from tokenplane_engine.decoding.output_rows import OutputRows
from tokenplane_engine.decoding.sampler import MAX_DEVICE_LOGPROBS
from tokenplane_engine.graph.recording import LOGITS
from tokenplane_engine.running.buffer_store import BufferStore
from tokenplane_engine.running.patches import Patches, may_sample
from tokenplane_engine.running.results import Scores, StepOutputs, StepResults
from tokenplane_engine.scheduling.schedule import Schedule
from tokenplane_engine.scheduling.sequence import TokenSequence


class DeviceSampler:
    """Launches `Sample` and `LogProbabilities` after a step's trace.

    They are no part of it, so one trace serves every kind of request, and a mask can be made while the model runs.
    """

    def __init__(self, device: Device, store: BufferStore, sequences: int, vocab_size: int, *, drafts: bool) -> None:
        """`sequences` is the most in one step. `drafts` says whether steps may hold draft tokens."""
        self._device = device
        self._vocab_size = vocab_size
        self._store = store
        self._patches = Patches(device, store)
        self._tables = EditTables(device, store, sequences, vocab_size, drafts=drafts)
        self._kernels: dict[tuple[Any, ...], Any] = {}
        self._sent: tuple[OutputRows, StepOutputs] | None = None  # Whose settings the device holds.
        self._lasting: Fields = {}  # The tables that those rows use.
        self._is_warm = False
        self._sample: kernels.Sample | None = None
        self._score: kernels.LogProbabilities | None = None

    @classmethod
    def open(cls, device: Device, sequences: int, vocab_size: int, *, drafts: bool) -> "DeviceSampler | None":
        """Return a sampler, or None if the device lacks one of the kernels, or the room for their tables."""
        limit = device.capabilities.max_buffer_bytes
        if not may_sample(device) or (limit is not None and table_bytes(sequences, vocab_size) > 2 * limit):
            return None
        store = BufferStore(device)
        with suppress(OutOfMemoryError):
            sampler = cls(device, store, sequences, vocab_size, drafts=drafts)
            if sampler._is_native():
                return sampler
        store.free()
        return None

    def warm_up(self) -> None:
        """Run each kernel on no rows, so that the backend has loaded it before the first request."""
        if self._is_warm:
            return
        sample, score = self._idle_kernels()
        self._run_idle([sample], score)
        self._is_warm = True

    def prepare(self, every: Iterable[StepOutputs], idle: Iterable[StepOutputs]) -> None:
        """Allocate and compile all that serving needs, on a device that allows neither after a capture.

        Buffers are allocated for `every` shape. The kernels run once for each size of logits among the `idle` steps,
        which have no live row.
        """
        for outputs in every:
            self._fullest_sample_kernel(outputs)
            self._patches.reserve(self._score_kernel(outputs).tokens)
        for outputs in {outputs.named[LOGITS]: outputs for outputs in idle}.values():
            samples = [self._sample_kernel(outputs, {}), self._fullest_sample_kernel(outputs)]
            self._run_idle(samples, self._score_kernel(outputs))

    def run(
        self, schedule: Schedule, rows: OutputRows, results: StepResults, running: Container[TokenSequence]
    ) -> None:
        """Launch what `rows` need, and tell `results` where to read it. A grammar needs its output's last token."""
        try:
            if self._sent is None or self._sent[0] is not rows or self._sent[1] is not results.outputs:
                self._send_settings(rows, results)
            if self._sample:
                results.chosen = self._sample.out
                self._launch_sample(self._sample, schedule, rows, results, running)
            if self._score:
                results.scores = Scores(self._score.columns, self._score.out, rows.logprobs)
                self._launch_score(self._score, rows)
        except BaseException:
            self._sent = None
            self._patches.discard()
            self._tables.forget()
            raise

    def release(self) -> None:
        """Let go of the last step's requests."""
        self._sent = None

    def _send_settings(self, rows: OutputRows, results: StepResults) -> None:
        """Write all that stays the same for as long as the same outputs share the steps."""
        outputs, write = results.outputs, self._device.write
        size = outputs.named[LOGITS].shape[0]
        self._sample = self._score = None
        if rows.is_sampled:
            self._lasting = self._tables.counts(rows, size) if rows.penalised else {}
            self._lasting |= self._tables.biases(rows, size) if rows.biased else {}
            self._sample = sample = self._sample_kernel(outputs, self._lasting)
            floats, keys = b"".join([row.floats for row in rows.settings]), b"".join([row.key for row in rows.settings])
            write(sample.settings, np.frombuffer(floats, np.float32).reshape(-1, 6))
            write(sample.keys, np.frombuffer(keys, np.int32).reshape(-1, 2))
            self._store.put(sample.top_k, [row.top_k for row in rows.settings])
        if rows.most_logprobs >= 0:
            self._score = self._score_kernel(outputs)
            self._store.put(self._score.wanted, rows.logprobs, -1)
        self._sent = rows, outputs

    def _launch_sample(
        self,
        sample: kernels.Sample,
        schedule: Schedule,
        rows: OutputRows,
        results: StepResults,
        running: Container[TokenSequence],
    ) -> None:
        if results.outputs.positions is None:
            self._store.put(sample.counters, rows.positions(schedule))
        if rows.masked:
            masks, results.errors = self._tables.masks(rows, sample.out.shape[0], running)
            sample = self._sample_kernel(results.outputs, self._lasting | masks)
        self._device.launch(sample)

    def _launch_score(self, score: kernels.LogProbabilities, rows: OutputRows) -> None:
        if rows.prompt_tokens:
            self._patches.add(score.tokens, [number for update in rows.prompt_tokens.items() for number in update])
            self._patches.launch()
        self._device.launch(score)

    def _sample_kernel(self, outputs: StepOutputs, tables: Fields) -> kernels.Sample:
        logits, store = outputs.named[LOGITS], self._store
        key = (kernels.Sample, logits, outputs.live, outputs.positions, *tables)
        if key not in self._kernels:
            assert outputs.tokens is not None
            size = logits.shape[0]
            self._kernels[key] = kernels.Sample(
                x=logits,
                out=outputs.tokens,
                settings=store.get("sampling_settings", (size, 6), "float32", Purpose.INPUT),
                top_k=store.indices("top_k", range(self._vocab_size + 1), size),
                keys=store.get("draw_keys", (size, 2), "int32", Purpose.INPUT),
                counters=outputs.positions or store.indices("counters", range(2**31), size),
                live=outputs.live,
                label="sample",
                **tables,
            )
        sample: kernels.Sample = self._kernels[key]
        return sample

    def _fullest_sample_kernel(self, outputs: StepOutputs) -> kernels.Sample:
        return self._sample_kernel(outputs, self._tables.every_field(outputs.named[LOGITS].shape[0]))

    def _score_kernel(self, outputs: StepOutputs) -> kernels.LogProbabilities:
        logits, store = outputs.named[LOGITS], self._store
        key = (kernels.LogProbabilities, logits, outputs.live)
        if key not in self._kernels:
            assert outputs.tokens is not None
            shape = (logits.shape[0], 1 + min(MAX_DEVICE_LOGPROBS, self._vocab_size))
            self._kernels[key] = kernels.LogProbabilities(
                x=logits,
                tokens=outputs.tokens,
                wanted=store.indices("wanted_logprobs", range(-1, shape[1]), shape[0]),
                columns=store.get("scored_tokens", shape, "int32", Purpose.ACTIVATION),
                out=store.get("logprobs", shape, "float32", Purpose.ACTIVATION),
                live=outputs.live,
                label="logprobs",
            )
        score: kernels.LogProbabilities = self._kernels[key]
        return score

    def _run_idle(self, samples: Iterable[kernels.Sample], score: kernels.LogProbabilities) -> None:
        """Launch the three kinds of kernel with no live row."""
        for sample in samples:
            self._device.launch(sample)
        self._patches.add(score.tokens, [])
        self._patches.launch()
        self._device.launch(score)

    def _is_native(self) -> bool:
        """Whether the device runs each kernel that a step may need, in its simplest and in its fullest form."""
        sample, score = self._idle_kernels()
        argmax = kernels.Argmax(x=sample.x, out=sample.out, live=sample.live)
        fullest = attrs.evolve(sample, **self._tables.every_field(1))  # type: ignore[arg-type]
        feeds = self._patches.reaches(sample.top_k, source=sample.out) and self._patches.reaches(sample.out)
        return feeds and all(map(self._device.supports, (argmax, sample, fullest, score)))

    def _idle_kernels(self) -> tuple[kernels.Sample, kernels.LogProbabilities]:
        """Return the two kernels over one row, which is padding."""
        logits = self._store.activation("idle_logits", 1, self._vocab_size, persistent=True)
        tokens = self._store.get("idle_tokens", (1,), "int32", Purpose.ACTIVATION)
        outputs = StepOutputs({LOGITS: logits}, self._store.indices("no_rows", range(1), 1), None, None, tokens)
        return self._sample_kernel(outputs, {}), self._score_kernel(outputs)
