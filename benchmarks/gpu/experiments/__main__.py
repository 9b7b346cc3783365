"""Runs one experiment in this process. Its figures hold an "error" if it found something wrong."""

import argparse
import json
import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu.in_place import ROOT


def _experiments(rehearsal: bool) -> dict[str, Callable[[], dict[str, Any]]]:
    from benchmarks.gpu.experiments import decode, formats, machine, model, questions, races, speed, wgmma

    def sized(real: Any, toy: Any) -> Any:
        return toy if rehearsal else real

    return {
        "machine": machine.describe,
        "compile": partial(machine.compile_kernels, most=sized(None, 2)),
        "races": partial(races.run, sized(races.FULL_SIZE, races.REHEARSAL)),
        "races-experts": partial(races.run, sized(races.EXPERTS_FULL_SIZE, races.EXPERTS_REHEARSAL)),
        "questions": questions.ask,
        "speed-1b": partial(speed.run, sized(speed.Plan(config=model.LLAMA_1B), speed.REHEARSAL)),
        "speed-8b": partial(speed.run, sized(speed.Plan(config=model.LLAMA_8B), speed.REHEARSAL)),
        "speed-formats": partial(formats.run, sized(formats.Plan(), formats.REHEARSAL)),
        "speed-wgmma": partial(wgmma.run, sized(wgmma.Plan(), wgmma.REHEARSAL)),
        "decode": partial(decode.run, sized(decode.Plan(config=model.LLAMA_1B), decode.REHEARSAL)),
    }


def main() -> str | None:
    """What went wrong, if anything did."""
    parser = argparse.ArgumentParser()
    parser.add_argument("name")
    parser.add_argument("figures", type=Path)
    parser.add_argument("--rehearse", action="store_true")
    options = parser.parse_args()
    try:
        import tokenplane as tp

        experiments = _experiments(options.rehearse)
    except ModuleNotFoundError as error:
        return (
            f"error: {error}: bring build/wheels from `benchmarks/gpu/run wheels`, or run `benchmarks/gpu/run install`"
        )
    if options.rehearse:
        runpy.run_path(str(ROOT / "tests/plugins/cuda/small_stand_in.py"))
    try:
        figures = experiments[options.name]()
    except tp.TokenplaneError as error:
        return f"error: {error}"
    options.figures.write_text(json.dumps(figures))
    return f"error: {figures['error']}" if "error" in figures else None


if __name__ == "__main__":
    sys.exit(main())
