"""Times decoding at batch 1, through `LLM.generate`, under each setting and beside the peer."""

from pathlib import Path
from statistics import median
from typing import Any

import attrs
import numpy as np

from benchmarks.gpu.experiments.model import TOY, kv_bytes_per_token, random_model
from tokenplane import open_device
from tokenplane_engine import LLM
from tokenplane_engine.frontends import measure

SETTINGS: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "bfloat16, L2 policy kv": {"l2_policy": "kv"},
    "bfloat16, L2 policy activations": {"l2_policy": "activations"},
    "bfloat16, no overlap": {"backend_options": {"overlap_kernels": False}},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
}
PEER = "PyTorch with CUDA graphs"
AIM = 0.7


@attrs.frozen(kw_only=True)
class Plan:
    config: dict[str, Any]
    contexts: tuple[int, ...] = (128, 8192)
    """Multiples of the block size, so that the prefix cache holds all of each."""
    tokens: int = 128
    rounds: int = 5
    peer_device: str = "cuda"


REHEARSAL = Plan(config=TOY, contexts=(16, 32), tokens=2, rounds=1, peer_device="cpu")


def run(plan: Plan) -> dict[str, Any]:
    """Under "rows", for each setting and context: the rates of the rounds, and the bytes that a step must read."""
    with open_device("cuda") as device:
        peaks = device.measure_peaks()
    assert peaks is not None
    with random_model(plan.config) as folder:
        rows = {setting: _ours(folder, plan, **options) for setting, options in SETTINGS.items()}
        result: dict[str, Any] = {**attrs.asdict(peaks), "rows": rows}
        try:
            rows[PEER] = {
                context: {"rates": _peer(folder, plan, context), "bytes": cell["bytes"]}
                for context, cell in rows["bfloat16"].items()
            }
        except Exception as error:  # Our own figures are still worth having.
            result["error"] = f"the peer did not run: {type(error).__name__}: {error}"
    print("\n".join(table(result)))
    return result


def table(result: dict[str, Any]) -> list[str]:
    bandwidth, rows = result["read_bytes_per_second"], result["rows"]
    lines = [
        f"Measured: {bandwidth / 1e9:,.0f} GB/s read, {result['flops'] / 1e12:,.1f} TFLOP/s. The aim is {AIM:.0%}.",
        "",
        "| Setting | Context | Tokens/s (range) | Share of bandwidth | To bfloat16 | To the peer |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for setting, cells in rows.items():
        for context, cell in cells.items():
            rate, rates = median(cell["rates"]), cell["rates"]
            ratios = [
                f"{rate / median(rows[to][context]['rates']):.2f}" if to in rows else "" for to in ("bfloat16", PEER)
            ]
            spread, share = f"{rate:,.0f} ({min(rates):,.0f} to {max(rates):,.0f})", rate * cell["bytes"] / bandwidth
            lines.append(f"| {setting} | {context} | {spread} | {share:.0%} | {' | '.join(ratios)} |")
    return lines


def _ours(folder: Path, plan: Plan, **options: Any) -> dict[int, dict[str, Any]]:
    config, cells, length = plan.config, {}, max(plan.contexts) + plan.tokens + 1
    kv_bytes = kv_bytes_per_token(config)
    with LLM(folder, backend="cuda", fallback=False, max_model_len=length, max_num_seqs=1, **options) as llm:
        for context in plan.contexts:
            workload = measure.Workload(
                title="", prompt_tokens=context + 1, output_tokens=plan.tokens, decode_only=True
            )
            prompts = measure.random_prompts(workload, config["vocab_size"], np.random.default_rng(context))
            rates = [measure.tokens_per_second(llm, workload, prompts) for _ in range(1 + plan.rounds)]
            read = measure.weight_bytes(llm) + kv_bytes * (context + plan.tokens // 2)
            cells[context] = {"rates": rates[1:], "bytes": read}  # The first round compiles and captures.
    return cells


def _peer(folder: Path, plan: Plan, context: int) -> list[float]:
    from benchmarks.gpu.experiments.torch_peer import TorchDecoder

    return TorchDecoder(folder, context + plan.tokens, plan.peer_device).rates(context, plan.tokens, plan.rounds)
