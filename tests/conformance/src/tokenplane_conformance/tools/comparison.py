"""`tokenplane compare`: a real prompt on a backend and on the reference, and the first place where they part."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

import tokenplane as tp
from tokenplane import checks
from tokenplane_conformance.oracle.precision import ROUNDOFF, Precision
from tokenplane_conformance.tools.comparison_progress import showing_progress
from tokenplane_conformance.tools.headings import where_it_ran
from tokenplane_conformance.tools.kernel_judge import KernelJudge
from tokenplane_conformance.tools.router_ties import RouterWatcher, first_tie
from tokenplane_engine import LLM, RequestOutput, SamplingParams
from tokenplane_reference import ReferenceBackend

# Log-probabilities may differ by the floor plus this many roundings of the coarsest declared dtype.
_MODEL_FLOOR, _MODEL_ROUNDINGS = 0.005, 256
# Two runs' routers agree if their logits differ by this share of the largest, plus this many roundings.
_ROUTER_FLOOR, _ROUTER_ROUNDINGS = 1e-4, 32
# An embedding or a score may differ by the model's floor plus this many roundings, relative to its size.
_POOLED_ROUNDINGS = 32


@attrs.frozen(kw_only=True)
class Comparison:
    lines: Sequence[str]
    divergence: str | None

    def __str__(self) -> str:
        return "\n".join([*self.lines, self.divergence or "No divergence."])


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
    """Three runs: on the reference, on the backend one checked kernel at a time, and on its own traces.

    A model that generates is greedy. Their progress goes to standard error.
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
        limit = llm.max_model_len
        expected = llm.generate([prompt], params)[0] if llm.task == "generate" else _pooled(llm, prompt)
    if not isinstance(expected, RequestOutput):
        checks.require(kv_cache_dtype is None and block_size is None, "a model that embeds or scores has no KV cache")
        device = {"backend": backend, "backend_options": backend_options, "tensor_parallel_size": tensor_parallel_size}
        return _compare_pooled(model, prompt, expected, revision=revision, quantization=quantization, **device)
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
        capabilities = llm.device.capabilities
        precision = Precision.of(capabilities)
        roundoff = max(precision.stored, precision.computed, ROUNDOFF[str(llm.kv_cache.dtype)])
        lines = [
            f"backend    {llm.backend}, run on {where_it_ran(capabilities)}: {precision}, {llm.kv_cache.dtype} cache",
            _kernels_line(judge, llm),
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
            divergence = divergence or _blame(name, allowed, "page tables and transfers")
    return Comparison(lines=lines, divergence=divergence)


def _compare_pooled(
    model: str | os.PathLike[str], prompt: str | Sequence[int], expected: tp.Array, **settings: Any
) -> Comparison:
    """The second and the third run of a model that embeds or scores. `expected` is the reference's result."""
    judge = KernelJudge()
    with (
        showing_progress("run 2 of 3, kernel by kernel", judge.counts),
        LLM(model, trace="none", extensions=[judge], **settings) as llm,
    ):
        runs = {"launched": _pooled_or_error(llm, prompt)}
        capabilities, precision = llm.device.capabilities, Precision.of(llm.device.capabilities)
        lines = [
            f"backend    {llm.backend}, run on {where_it_ran(capabilities)}: {precision}",
            _kernels_line(judge, llm),
        ]
        what = "embeddings" if llm.task == "embed" else "scores"
    if judge.divergence is None:
        warmup = None if capabilities.capture_anytime else tp.WarmupConfig()
        with showing_progress("run 3 of 3, from traces"), LLM(model, warmup=warmup, **settings) as llm:
            runs["traced"] = _pooled_or_error(llm, prompt)

    size = np.abs(expected).max() if what == "embeddings" else max(1.0, np.abs(expected).max())
    allowed = size * (_MODEL_FLOOR + _POOLED_ROUNDINGS * max(precision.stored, precision.computed))
    divergence = judge.divergence
    for name, found in runs.items():
        if isinstance(found, tp.TokenplaneError):
            divergence = divergence or f"The {name} run failed: {found}"
            continue
        lines.append(f"{name:11}the {what} differ from the reference's by at most {np.abs(found - expected).max():.2g}")
        # The reference is no measure of the whole if it has rounded the weights in another way.
        is_rounded = settings["quantization"] or judge.saw_own_formats
        measure = runs["launched"] if name == "traced" or is_rounded else expected
        if not isinstance(measure, tp.TokenplaneError) and np.abs(found - measure).max() > allowed:
            divergence = divergence or _blame(name, allowed, "transfers")
    return Comparison(lines=lines, divergence=divergence)


def _pooled(llm: LLM, prompt: str | Sequence[int]) -> tp.Array:
    """The embeddings of the prompt and of its first half, which share a step; or their scores for the prompt."""
    texts: list[Any] = [prompt, prompt[: (len(prompt) + 1) // 2]]
    if llm.task == "embed":
        return np.array([result.outputs.embedding for result in llm.embed(texts)])
    return np.array([result.outputs.score for result in llm.score(texts[0], texts)])


def _pooled_or_error(llm: LLM, prompt: str | Sequence[int]) -> tp.Array | tp.TokenplaneError:
    """The engine fails a result that is not finite, and the judge may have found its cause."""
    try:
        return _pooled(llm, prompt)
    except tp.TokenplaneError as error:
        return error


def _kernels_line(judge: KernelJudge, llm: LLM) -> str:
    line = f"kernels    {judge.checked} checked against float64"
    if llm.device.fallbacks:
        line += f"; fell back: {', '.join(sorted(llm.device.fallbacks))}"
    return line


def _blame(run: str, allowed: float, suspects_when_launched: str) -> str:
    suspects = "trace capture" if run == "traced" else suspects_when_launched
    return (
        f"Each kernel is right on its own inputs, but the {run} run diverges by more than {allowed:.2g}: "
        f"suspect {suspects}, and run `tokenplane conform`."
    )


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
