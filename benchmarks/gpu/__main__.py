"""Runs each part, and writes gpu.md and gpu.json after each, so that a later failure loses nothing."""

import argparse
import json
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tokenplane as tp
from benchmarks.gpu import checks, decode, questions
from benchmarks.gpu.model import LLAMA_1B

PARTS = ("conformance", "questions", "decode", "sanitizer")


def main(arguments: Sequence[str] | None = None, plan: decode.Plan | None = None) -> int:
    """0 if every part ran and every check passed, 1 if not, and 3 with no GPU."""
    parser = argparse.ArgumentParser(prog="benchmarks/gpu/run", description="Check and measure the cuda backend.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--out", type=Path, default=Path("reports/gpu"))
    options = parser.parse_args(arguments)
    try:
        with tp.open_device("cuda") as device:
            declared = device.capabilities
    except tp.TokenplaneError as error:
        print(f"error: {error}", file=sys.stderr)
        return 3
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"device": declared.device_name, "sdk": declared.sdk_version, "ran_on": declared.ran_on}
    with tempfile.TemporaryDirectory() as scratch:
        parts: dict[str, Callable[[], dict[str, Any]]] = {
            "conformance": lambda: checks.conformance(out),
            "questions": questions.ask,
            "decode": lambda: decode.run(plan or decode.Plan(config=LLAMA_1B)),
            "sanitizer": lambda: checks.sanitizer(out, Path(scratch)),
        }
        for part in options.only:
            try:
                results[part] = parts[part]()
            except Exception as error:
                traceback.print_exc()
                results[part] = {"error": f"{type(error).__name__}: {error}"}
            (out / "gpu.json").write_text(json.dumps(results, indent=1) + "\n")
            (out / "gpu.md").write_text(_markdown(results))
    print(_markdown(results))
    return int(any(name == "error" or value is False for part in options.only for name, value in results[part].items()))


def _markdown(results: dict[str, Any]) -> str:
    lines = [f"# {results['device']}", "", f"Ran on: {results['ran_on']}. {results['sdk']}."]
    for part in filter(results.__contains__, PARTS):
        lines += ["", f"## {part.capitalize()}", ""]
        entries = results[part]
        if "rows" in entries:
            lines += [*decode.table(entries), ""]
        for name, value in entries.items():
            if isinstance(value, bool):
                lines.append(f"- {name}: " + ("passed" if value else f"FAILED, see {name}.log"))
            elif isinstance(value, str):
                lines.append(f"- {name}: **{value}**")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    sys.exit(main())
