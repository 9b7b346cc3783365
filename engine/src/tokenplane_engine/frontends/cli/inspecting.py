"""`tokenplane inspect`: what a model would need of a backend, or what an engine folder holds."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenplane import InvalidInputError
from tokenplane_engine.building.description import describe
from tokenplane_engine.checkpoints.source import find_engine
from tokenplane_engine.frontends.cli.build import render_engine
from tokenplane_engine.frontends.cli.options import Model, some_engine_options
from tokenplane_engine.inspection.forecast import forecast

_OPTIONS = (
    "revision", "backend", "backend_option", "quantization", "kv_cache_dtype", "block_size", "num_blocks",
    "kv_cache_memory_bytes", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "tensor_parallel_size",
)  # fmt: skip


@some_engine_options(_OPTIONS)
def inspect(
    settings: dict[str, Any],
    model: Model,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say whether a model runs, with what memory and which fallbacks, before its weights download.

    For an engine folder: check its files, and show its limits, its profiles and the memory that it needs.
    """
    if engine := find_engine(model):
        _inspect_engine(engine.path, settings, as_json)
        return
    about = forecast(model, **settings)
    print(json.dumps(about, indent=2) if as_json else "\n".join(_render(about)))
    raise typer.Exit(0 if about["runs"] else 1)


def _inspect_engine(folder: Path, settings: dict[str, Any], as_json: bool) -> None:
    if settings:
        raise InvalidInputError(
            f"{folder} is an engine folder, which is described for every backend at once: "
            "give no option but --json, or inspect the model that it is from"
        )
    about = describe(folder)
    print(json.dumps(about, indent=2) if as_json else "\n".join(render_engine(about)))


def _render(about: dict[str, Any]) -> list[str]:
    """Render the parts that are there. A refused model may lack any but the verdict."""
    lines = []
    if "model_type" in about:
        lines += _render_model(about)
    if "memory_bytes" in about:
        lines += [*_render_memory(about), "", *_render_fallbacks(about), ""]
    return [*lines, _verdict(about)]


def _render_model(about: dict[str, Any]) -> list[str]:
    parameters = _count(about["parameters"])
    if about["active_parameters"] != about["parameters"]:
        parameters += f", of which a token uses {_count(about['active_parameters'])}"
    return [
        f"Family      {about['model_type']}",
        f"Layers      {', '.join(f'{count} {kind}' for kind, count in about['layers'].items())}",
        f"Parameters  {parameters}",
        f"Context     {about['max_length']:,} tokens",
        *_render_gguf(about.get("gguf_bytes", {})),
        f"Backend     {about['backend']} ({about['device']})",
        "",
    ]


def _render_gguf(by_type: dict[str, int]) -> list[str]:
    if not by_type:
        return []
    return [f"GGUF        {', '.join(f'{_megabytes(size)} of {name}' for name, size in by_type.items())}"]


def _render_memory(about: dict[str, Any]) -> list[str]:
    notes = {
        "weights": " and ".join(name for name, size in about["weight_bytes"].items() if _is_notable(size, about)),
        "kv_cache": f"{about['kv_cache_dtype']}, {about['kv_bytes_per_token']:,} bytes a token",
        "activations": f"for steps of {about['max_num_batched_tokens']:,} tokens",
    }
    chips = about["tensor_parallel_size"]
    where = f" on each of {chips} chips" if chips > 1 else ""
    lines = [f"Memory{where} for one sequence of {about['max_model_len']:,} tokens"]
    for name, size in about["memory_bytes"].items():
        if size:
            lines.append(f"  {name:16}{_megabytes(size):>16}  {notes.get(name, '')}".rstrip())
    free = "not reported" if about["free_bytes"] is None else _megabytes(about["free_bytes"])
    return [*lines, f"  {'free':16}{free:>16}"]


def _is_notable(size: int, about: dict[str, Any]) -> bool:
    """Leave out the dtype of the norms and biases."""
    return bool(100 * size >= about["memory_bytes"]["weights"])


def _render_fallbacks(about: dict[str, Any]) -> list[str]:
    lines = ["Fallbacks, which run slowly on the host" if about["fallbacks"] else "No kernel falls back."]
    lines += [f"  {one['kernel']}, first in {one['first']}: {one['reason']}" for one in about["fallbacks"]]
    if about["fallback_weight_bytes"]:
        lines.append(
            f"  Their weights take at least {_megabytes(about['fallback_weight_bytes'])} of the host's memory."
        )
    if about["unasked_kernels"]:
        lines = lines if about["fallbacks"] else []
        kernels = ", ".join(about["unasked_kernels"])
        lines.append(f"{about['backend']} has too little memory to be asked whether it runs these kernels: {kernels}")
    return lines


def _verdict(about: dict[str, Any]) -> str:
    if not about["runs"]:
        return f"It does not run: {about['reason']}"
    cache = about["kv_cache"]
    verdict = f"It runs, with a KV cache of {_megabytes(cache['bytes'])}"
    if cache["longest_sequence"] < about["max_model_len"]:
        verdict += (
            f", which limits a sequence to {cache['longest_sequence']:,} of its {about['max_model_len']:,} tokens"
        )
    return f"{verdict}."


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _count(number: int) -> str:
    for unit, size in (("billion", 1e9), ("million", 1e6)):
        if number >= size:
            return f"{number / size:,.1f} {unit}"
    return f"{number:,}"
