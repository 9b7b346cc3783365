"""`tokenplane compare`: a real prompt on a backend and on the reference, and the first place where they part."""

import os
from collections.abc import Generator, Mapping, Sequence
from typing import Any

import attrs

import tokenplane as tp
from tokenplane import hookimpl, kernels
from tokenplane_conformance.oracle import own_formats
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_conformance.oracle.page_tails import open_page_tails
from tokenplane_conformance.oracle.precision import ROUNDOFF, Precision
from tokenplane_conformance.oracle.step import WrongResult, check_step
from tokenplane_conformance.rules import RuleBroken
from tokenplane_conformance.tools.comparison_progress import showing_progress
from tokenplane_conformance.tools.headings import where_it_ran
from tokenplane_conformance.tools.router_ties import RouterWatcher, first_tie
from tokenplane_engine import LLM, RequestOutput, SamplingParams
from tokenplane_reference import ReferenceBackend

# A trained model's sums are less like a random walk than the suite's, so a kernel gets this many times its slack.
_KERNEL_MARGIN = 4
# Log-probabilities may differ by the floor plus this many roundings of the coarsest declared dtype.
_MODEL_FLOOR, _MODEL_ROUNDINGS = 0.005, 256
# Two runs' routers agree if their logits differ by this share of the largest, plus this many roundings.
_ROUTER_FLOOR, _ROUTER_ROUNDINGS = 1e-4, 32

Wrapper = Generator[None, Any, Any]


@attrs.frozen(kw_only=True)
class Comparison:
    lines: Sequence[str]
    divergence: str | None

    def __str__(self) -> str:
        return "\n".join([*self.lines, self.divergence or "No divergence."])


class KernelJudge:
    """An extension that checks each kernel on the inputs that it really got, so no error is blamed on a later one."""

    contract_version = 2

    def __init__(self) -> None:
        self.checked = 0
        self.divergence: str | None = None
        self.saw_quantized_weights = self.saw_own_formats = False
        self._weights_checked = 0
        self._step = 0
        self._first_table: tp.Buffer | None = None

    def counts(self) -> str:
        """What it has checked so far."""
        weights = f"{self._weights_checked} weights checked"
        return f"{weights}, step {self._step}, {self.checked} kernels checked" if self._step else weights

    @hookimpl
    def device_opened(self, device: tp.Device) -> None:
        self._device, self._precision = device, Precision.of(device.capabilities)

    @hookimpl
    def capture_trace(self, step: tp.Step) -> tp.Step:
        return step

    @hookimpl(wrapper=True)
    def write(self, buffer: tp.Buffer, data: tp.Array | tp.QuantizedArray) -> Wrapper:
        result = yield
        loaded = buffer.spec.purpose in (tp.Purpose.WEIGHT, tp.Purpose.EMBEDDING, tp.Purpose.CONSTANT)
        if loaded and data.shape == buffer.shape and self.divergence is None:
            self.saw_quantized_weights |= isinstance(data, tp.QuantizedArray)
            self.saw_own_formats |= buffer.spec.own_format is not None
            try:
                self._check_loaded(buffer, data)
            except RuleBroken as error:
                self.divergence = f"First divergence: the weight {buffer.spec.name}, as it was loaded\n{error}"
            self._weights_checked += 1
        return result

    @hookimpl
    def launch_fallback(self, kernel: kernels.Kernel) -> None:
        self._count_step(kernel)

    @hookimpl(wrapper=True)
    def launch(self, kernel: kernels.Kernel) -> Wrapper:
        self._count_step(kernel)
        if self.divergence is not None:
            return (yield)
        state = {buffer: self._held(buffer) for buffer in kernel.reads}
        if self._device.capabilities.whole_page_writes:
            open_page_tails([kernel], state)
        result = yield
        try:
            check_step([kernel], state, self._device.read, self._precision, _KERNEL_MARGIN)
        except WrongResult as error:
            scope, _, name = error.kernel.label.partition(".")
            where = f"layer {name.partition('.')[0]}" if scope == "layers" else "outside the layers"
            whole = "" if error.kernel is kernel else f", within {type(kernel).__name__}"
            # A Scatter prepares the inputs of a step, so it comes before the embedding that starts it.
            step = self._step + isinstance(kernel, kernels.Scatter)
            self.divergence = (
                f"First divergence: {where}, kernel {type(error.kernel).__name__} ({error.kernel.label}{whole}), "
                f"in step {step}\n{error}"
            )
        self.checked += 1
        return result

    def _check_loaded(self, buffer: tp.Buffer, data: tp.Array | tp.QuantizedArray) -> None:
        rule = "a buffer holds exactly what was written to it"
        if isinstance(data, tp.QuantizedArray):
            found = self._device.read_quantized(buffer).arrays
            for name, array in data.arrays.items():
                Estimate.exactly(array).check(found[name], rule, f"{name} of {buffer}")
        elif buffer.spec.own_format is not None:
            bits = self._device.capabilities.own_formats[buffer.spec.own_format]
            own_formats.kept_in(bits, data).check(self._device.read(buffer), own_formats.RULE, buffer)
        else:
            held = self._device.read(buffer)
            if not (data == held).all():
                Estimate.exactly(data).check(held, rule, buffer)

    def _count_step(self, kernel: kernels.Kernel) -> None:
        """A step starts with its embedding, or with the first part of one that is split over several buffers."""
        if isinstance(kernel, kernels.Embedding):
            self._first_table = self._first_table or kernel.table
            self._step += kernel.table is self._first_table

    def _held(self, buffer: tp.Buffer) -> Estimate:
        device = self._device
        return Estimate.exactly(device.read_quantized(buffer) if buffer.spec.quantization else device.read(buffer))


def compare_with_reference(
    model: str | os.PathLike[str],
    prompt: str | Sequence[int],
    *,
    backend: str | type[tp.Backend],
    backend_options: Mapping[str, Any] | None = None,
    tensor_parallel_size: int | None = None,
    revision: str | None = None,
    max_tokens: int = 3,
    quantization: str | None = None,
    kv_cache_dtype: str | None = None,
    block_size: int | None = None,
) -> Comparison:
    """Three greedy runs: on the reference, on the backend one checked kernel at a time, and on its own traces.

    Their progress goes to standard error.
    """
    # A bad name or option is refused before the slow part.
    tp.open_device(backend, options=backend_options, tensor_parallel_size=tensor_parallel_size).close()
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=5, prompt_logprobs=0)
    expected_routers, routers = RouterWatcher(), RouterWatcher()
    shared: dict[str, Any] = {"revision": revision, "quantization": quantization, "max_num_seqs": 1}
    with (
        showing_progress("run 1 of 3, on the reference"),
        LLM(model, backend=ReferenceBackend, trace="none", extensions=[expected_routers], **shared) as llm,
    ):
        (expected,), limit = llm.generate([prompt], params), llm.max_model_len
    tokens, judge = expected.prompt_token_ids, KernelJudge()
    settings: dict[str, Any] = shared | {
        "backend": backend, "backend_options": backend_options, "tensor_parallel_size": tensor_parallel_size,
        "block_size": block_size, "kv_cache_dtype": kv_cache_dtype,
        "max_model_len": min(limit, len(tokens) + max_tokens),
    }  # fmt: skip
    with (
        showing_progress("run 2 of 3, kernel by kernel", judge.counts),
        LLM(model, trace="none", extensions=[judge, routers], **settings) as llm,
    ):
        (stepped,) = llm.generate([tokens], params, return_errors=True)
        capabilities, fallbacks = llm.device.capabilities, sorted(llm.device.fallbacks)
        precision = Precision.of(capabilities)
        roundoff = max(precision.stored, precision.computed, ROUNDOFF[str(llm.kv_cache.dtype)])
        lines = [
            f"backend    {llm.backend}, run on {where_it_ran(capabilities)}: {precision}, {llm.kv_cache.dtype} cache",
            f"kernels    {judge.checked} checked against float64"
            + f"; fell back: {', '.join(fallbacks)}" * bool(fallbacks),
            f"reference  {_continuation(expected)}",
        ]
    runs = {"launched": stepped}
    if judge.divergence is None:
        with showing_progress("run 3 of 3, from traces"), LLM(model, **settings) as llm:
            (runs["traced"],) = llm.generate([tokens], params, return_errors=True)

    if judge.saw_quantized_weights and precision.quantized_activation_bits:
        roundoff = max(roundoff, 2.0**-precision.quantized_activation_bits)
    allowed, divergence = _MODEL_FLOOR + _MODEL_ROUNDINGS * roundoff, judge.divergence
    tie = first_tie(expected_routers, routers, _ROUTER_FLOOR + _ROUTER_ROUNDINGS * roundoff)
    for name, run in runs.items():
        if isinstance(run, tp.TokenplaneError):
            divergence = divergence or f"The {name} run failed: {run}"
            continue
        lines.append(
            f"{name:11}{_continuation(run)}; log-probabilities differ by at most {_distance(expected, run):.2g}"
        )
        # The reference is no measure of the whole if it has rounded the weights in another way.
        measure = stepped if name == "traced" or quantization or judge.saw_own_formats else expected
        if not isinstance(measure, RequestOutput) or _distance(measure, run) <= allowed:
            continue
        if measure is expected and tie and _distance(measure, run, positions=tie[0]) <= allowed:
            lines.append(
                f"router     a near-tie in {tie[1]} chose other experts at position {tie[0]}, so only the positions "
                "before it count: another --prompt may have none"
            )
        else:
            suspects = "trace capture" if name == "traced" else "page tables and transfers"
            divergence = divergence or (
                f"Each kernel is right on its own inputs, but the {name} run diverges by more than {allowed:.2g}: "
                f"suspect {suspects}, and run `tokenplane conform`."
            )
    return Comparison(lines=lines, divergence=divergence)


def _continuation(result: RequestOutput) -> str:
    return repr(result.outputs[0].text or result.outputs[0].token_ids)


def _distance(first: RequestOutput, second: RequestOutput, positions: int | None = None) -> float:
    """The largest difference in a log-probability that both report, for as long as both chose the same tokens."""
    rows = [[*(result.prompt_logprobs or [])[1:], *(result.outputs[0].logprobs or [])] for result in (first, second)]
    largest = 0.0
    for a, b in list(zip(*rows, strict=True))[:positions]:
        assert a is not None
        assert b is not None
        largest = max(largest, max((abs(a[token] - b[token]) for token in a.keys() & b.keys()), default=float("inf")))
        if next(iter(a)) != next(iter(b)):
            break
    return largest
