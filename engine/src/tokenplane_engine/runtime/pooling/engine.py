"""The loop's body for a pooling model: pack the inputs that wait into a step, and run it."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import attrs
import numpy as np

from tokenplane import Array, Device, DeviceLostError, TokenplaneError, WarmupConfig
from tokenplane_engine.graph.recording import StepInput
from tokenplane_engine.models.pooling_model import PoolingModel
from tokenplane_engine.models.tasks import OUTPUT
from tokenplane_engine.outputs import Stats
from tokenplane_engine.running.encoder_runner import EncoderBatch, EncoderRunner, Outputs
from tokenplane_engine.runtime.pooling import pooler
from tokenplane_engine.runtime.pooling.queue import Entry, InputQueue
from tokenplane_engine.runtime.pooling.request import Input, PoolingRequest
from tokenplane_engine.runtime.roster import as_tokenplane_error
from tokenplane_engine.scheduling.sequence import RequestGroup


def pools_one_row(model: PoolingModel) -> bool:
    """Whether only one token of each input is pooled, so that the end of the graph can skip the others."""
    return model.sentences.modes in (("cls",), ("lasttoken",))


class PoolingEngine:
    """Runs the inputs of all requests in shared steps. A failure ends the requests that it touches.

    An input that is longer than a step runs by itself, a layer at a time, between the steps of the others.
    """

    def __init__(
        self, device: Device, model: PoolingModel, runner: EncoderRunner, *, max_inputs: int, max_rows: int
    ) -> None:
        self.max_inputs = max_inputs
        self._max_rows = max_rows
        self._device = device
        self._model = model
        self._runner = runner
        self._requests: weakref.WeakSet[PoolingRequest] = weakref.WeakSet()
        self._short = InputQueue()
        self._long = InputQueue()
        self._long_run: tuple[Entry, Generator[None, None, Outputs]] | None = None
        self._running = 0
        self._steps = 0
        self._computed_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self._short.size or self._long.size or self._long_run)

    def add(self, requests: list[PoolingRequest], group: RequestGroup) -> None:
        for request in requests:
            self._requests.add(request)
            for number in range(len(request.inputs)):
                entry = Entry(request, number)
                queue = self._long if entry.length > self._max_rows else self._short
                queue.add(entry, group)
            if not request.inputs:
                request.finish()

    def cancel(self, requests: list[PoolingRequest]) -> None:
        for request in requests:
            request.finish(TokenplaneError("the request was cancelled"))

    def step(self) -> None:
        if entries := self._short.take(self.max_inputs, self._max_rows):
            with self._running_step(entries):
                self._answer(entries, self._runner.run(self._batch([entry.input for entry in entries])))
        self._advance_long_input()

    def warm_up(self, config: WarmupConfig) -> None:
        """Run and trace each size of step, with an input of one token. No field of `config` applies."""
        self._runner.warm_up(self._batch([Input.of([0], [0])]), self._max_rows)

    def abandon(self, error: TokenplaneError) -> None:
        """End every request with `error`, without touching the device."""
        for request in list(self._requests):
            request.finish(error)

    def stats(self) -> Stats:
        zeros = dict.fromkeys(attrs.fields_dict(Stats), 0)
        return attrs.evolve(
            Stats(**zeros),
            steps=self._steps,
            computed_tokens=self._computed_tokens,
            trace_captures=self._runner.captures,
            trace_replays=self._runner.replays,
            fallbacks=sum(self._device.fallbacks.values()),
            running=self._running,
            waiting=self._short.size + self._long.size,
        )

    def close(self) -> None:
        try:
            self._end_long_run()
        finally:
            self._device.close()

    def _advance_long_input(self) -> None:
        """Run one more layer of the long input that is under way, or the first of the next."""
        if self._long_run is None:
            for entry in self._long.take(1, None):
                self._long_run = entry, self._runner.run_by_layer(self._batch([entry.input]))
        if self._long_run is None:
            return
        entry, layers = self._long_run
        with self._running_step([entry]):
            if entry.request.done.is_set():
                self._end_long_run()
                return
            try:
                next(layers)
            except StopIteration as end:
                self._long_run = None
                self._answer([entry], end.value)

    def _end_long_run(self) -> None:
        run, self._long_run = self._long_run, None
        if run:
            run[1].close()

    @contextmanager
    def _running_step(self, entries: Sequence[Entry]) -> Iterator[None]:
        """Count a step, and end its requests if it fails. Only the error of a lost device is raised."""
        self._running = len(entries)
        self._steps += 1
        try:
            yield
        except DeviceLostError:
            raise
        except Exception as error:
            for entry in entries:
                entry.request.finish(as_tokenplane_error(error, f"a step on {self._device.name} failed"))
        finally:
            self._running = 0

    def _batch(self, inputs: Sequence[Input]) -> EncoderBatch:
        lengths = [len(one.token_ids) for one in inputs]
        starts = list(accumulate(lengths, initial=0))
        if self._model.sentences.modes == ("lasttoken",):
            output_rows = [start - 1 for start in starts[1:]]
        else:
            output_rows = [start + one.unpooled for start, one in zip(starts, inputs, strict=False)]
        ids = {
            StepInput.TOKENS: np.concatenate([one.token_ids for one in inputs]),
            StepInput.TOKEN_TYPES: np.concatenate([one.token_types for one in inputs]),
            StepInput.POSITION_IDS: np.concatenate([self._positions(one.token_ids) for one in inputs]),
        }
        return EncoderBatch(lengths=lengths, ids=ids, output_rows=output_rows)

    def _positions(self, token_ids: Array) -> Array:
        """Return an input's rows in a learnt table of positions."""
        padding_id = self._model.padding_id
        if padding_id is None:
            return np.arange(len(token_ids))
        counts = np.not_equal(token_ids, padding_id)
        return np.asarray(padding_id + np.cumsum(counts) * counts)

    def _answer(self, entries: Sequence[Entry], outputs: Outputs) -> None:
        self._computed_tokens += sum(entry.length for entry in entries)
        start = 0
        for entry in entries:
            if pools_one_row(self._model):
                states = outputs[OUTPUT][start : start + 1]
                start += 1
            else:
                states = outputs[OUTPUT][start + entry.input.unpooled : start + entry.length]
                start += entry.length
            with np.errstate(all="ignore"):
                vector = self._pool(entry, states)
            if np.isfinite(vector).all() and np.isfinite(states[0]).all():  # A sigmoid would hide an infinite logit.
                entry.request.answer(entry.number, vector)
            else:
                message = f"input {entry.number}: the model's output on {self._device.name} is not finite"
                entry.request.finish(TokenplaneError(message))

    def _pool(self, entry: Entry, states: Array) -> Array:
        config = self._model.sentences
        if self._model.task == "score":
            return pooler.score(states[0], config)
        return pooler.embedding(states, entry.input.unpooled, config, entry.request.vectors.shape[1])
