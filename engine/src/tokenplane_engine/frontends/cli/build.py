"""`tokenplane build`, and how an engine folder's limits are shown."""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from tokenplane_engine.building import builder
from tokenplane_engine.checkpoints.builder_config import BuilderConfig, own_names
from tokenplane_engine.checkpoints.engine_folder import read_engine
from tokenplane_engine.checkpoints.packed_file import describe_packed
from tokenplane_engine.files import read_json
from tokenplane_engine.frontends.cli.options import Revision, option_group

EngineDir = Annotated[Path, typer.Argument(help="The engine's folder.", show_default=False)]


def _key(text: str, default: object = None) -> Any:
    """Make the option for one key of `BuilderConfig`. `default` is only shown, so that `--config` can set the key."""
    shown = False if default is None else str(default)
    return typer.Option(help=text, metavar="N", show_default=shown, rich_help_panel="Limits and roles")


def _builder_keys(
    max_input_len: Annotated[int | None, _key("The longest prompt.", 1024)] = None,
    max_batch_size: Annotated[int | None, _key("The most sequences that run at once.", 4)] = None,
    max_num_seqs: Annotated[int | None, _key("Another name for --max-batch-size.")] = None,
    max_kv_cache_capacity: Annotated[int | None, _key("The longest prompt plus output.", 4096)] = None,
    max_model_len: Annotated[int | None, _key("Another name for --max-kv-cache-capacity.")] = None,
    max_lora_rank: Annotated[int | None, _key("The largest rank of an adapter.", "no adapters")] = None,
    max_lm_heads: Annotated[int | None, _key("LM heads that can be bound at run time.", "none")] = None,
    eagle_base: Annotated[bool | None, _key("The engine verifies trees of draft tokens.")] = None,
    eagle_draft: Annotated[bool | None, _key("SOURCE is an EAGLE-3 draft, and ENGINE_DIR its base.")] = None,
    max_verify_tree_size: Annotated[int | None, _key("The nodes that a base verifies for one sequence.", 60)] = None,
    max_draft_tree_size: Annotated[int | None, _key("The nodes that a draft runs for one sequence.", 60)] = None,
    trt_native_ops: Annotated[bool | None, _key("Basic kernels only, and no fused ones.")] = None,
    profiling_detailed: Annotated[bool | None, _key("Keep layer names and shapes for the profiler.")] = None,
) -> dict[str, Any]:
    return own_names({name: value for name, value in locals().items() if value is not None})


@option_group("keys", _builder_keys)
def build(
    keys: dict[str, Any],
    source: Annotated[
        str, typer.Argument(help="A hub name, a model folder, a GGUF file or an ONNX folder.", show_default=False)
    ],
    engine_dir: EngineDir,
    revision: Revision = None,
    config: Annotated[Path | None, typer.Option(help="Limits and roles as JSON. Options win.", metavar="FILE")] = None,
    quantization: Annotated[str | None, typer.Option(help="Round the weights.", metavar="int8|int4")] = None,
    calibration: Annotated[
        str | None,
        typer.Option(help="Round with less loss, guided by text, JSONL or the model's own text.", metavar="FILE|self"),
    ] = None,
    pack: Annotated[
        bool, typer.Option(help="Also store the weights as the backend holds them: an instant start, twice the disk.")
    ] = True,
    backend: Annotated[str, typer.Option(help="Packs the weights, and runs calibration.", metavar="NAME")] = "auto",
    vocab_map: Annotated[Path | None, typer.Option(help="The ids that the LM head keeps.", metavar="FILE")] = None,
) -> None:
    """Make a self-contained engine folder, which runs on any backend."""
    stored = read_json(config) if config else {}
    from_file = own_names(stored.get("builder_config", stored))  # It may be an engine's own config.json.
    asked = BuilderConfig(**(from_file | keys))
    built = builder.build(
        source,
        engine_dir,
        asked,
        revision=revision,
        quantization=quantization,
        calibration=calibration,
        backend=backend,
        vocab_map=vocab_map,
        pack=pack,
    )
    print(f"Built the draft of {engine_dir}" if built.eagle_draft else f"Built {engine_dir}")
    print("\n".join(_pairs(built.to_dict())))
    engine = read_engine(engine_dir.expanduser())
    if engine and not built.eagle_draft and (packed := describe_packed(engine)):
        print(f"{_render_packed(packed)}. --no-pack leaves them out")
    if engine and calibration:
        print(_render_calibration(msgspec.to_builtins(engine.calibration)))


def render_engine(about: dict[str, Any]) -> list[str]:
    """Render what `describe` says of an engine folder."""
    layers = ", ".join(f"{count} {kind}" for kind, count in about["layers"].items())
    kept = f", of which the LM head keeps {about['reduced_vocab_size']:,}" if about["reduced_vocab_size"] else ""
    lines = [
        f"{about['model_type']} engine, format version {about['format_version']}",
        f"Layers: {layers}. Tokens: {about['vocab_size']:,}{kept}. Weights: {about['quantization'] or 'not quantised'}",
    ]
    if "packed" in about:
        lines.append(_render_packed(about["packed"]))
    if "calibration" in about:
        lines.append(_render_calibration(about["calibration"]))
    lines += _render_limits("Engine", about)
    if "draft" in about:
        lines += _render_limits("Draft", about["draft"])
    lines += ["", "Memory needed for a full batch"]
    for name, size in about["memory_bytes"].items():
        lines.append(f"  {name:28}{size / 1e6:10,.1f} MB")
    return lines


def _render_packed(packed: dict[str, Any]) -> str:
    return f"Weights packed for an instant start on {packed['backend']}: {packed['bytes'] / 1e6:,.1f} MB"


def _render_calibration(report: dict[str, Any]) -> str:
    return (
        f"Calibrated with {report['tokens']:,} tokens. KL divergence from the unquantised model: "
        f"{report['kl_divergence']:.3g} nats, on {report['held_out_tokens']:,} held-out tokens"
    )


def _render_limits(title: str, part: dict[str, Any]) -> list[str]:
    """Render the limits and the profiles of an engine or of its draft."""
    lines = ["", f"{title} limits", *_pairs(part["builder_config"])]
    for phase, inputs in part["profiles"].items():
        heading = f"{title} {phase} profile"
        lines += ["", f"{heading:30}{'minimum':22}{'usual':22}maximum"]
        for name, shapes in inputs.items():
            columns = " ".join(f"{list(shape)!s:21}" for shape in shapes.values())
            lines.append(f"  {name:28}{columns.rstrip()}")
    return lines


def _pairs(values: dict[str, Any]) -> list[str]:
    return [f"  {name:28}{json.dumps(value)}" for name, value in values.items()]
