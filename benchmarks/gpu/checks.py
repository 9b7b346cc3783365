"""The commands that test the backend on the card: conformance, the plugin's own tests, and compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
_CONFORM = [sys.executable, "-m", "tokenplane_engine", "conform", "--backend", "cuda"]
_OWN_TESTS = [sys.executable, "-m", "pytest", "-q", "tests/cuda/test_kernels.py", "tests/cuda/test_boxes.py"]
_TIMEOUT_SECONDS = 1800


def conformance(out: Path) -> dict[str, bool]:
    reports = ["--report", str(out / "conformance.json"), "--html", str(out / "conformance.html")]
    commands = {
        "conformance": [*_CONFORM, "--require", "dense,int8,int4,tree,lora", *reports],
        "conformance-float16": [*_CONFORM, "--backend-option", "dtype=float16", "-m", "essential"],
        "own-tests": _OWN_TESTS,
    }
    return {name: passes(command, out / f"{name}.log") for name, command in commands.items()}


def sanitizer(out: Path, scratch: Path) -> dict[str, bool]:
    # The plugin expects some calls to fail, such as the one that counts a kernel's parameters.
    base = [str(sanitizer_program(scratch)), "--error-exitcode", "9", "--report-api-errors", "no"]
    base += ["--launch-timeout", "120"]
    commands = {
        "memcheck-conformance": [*base, "--tool", "memcheck", *_CONFORM, "--in-process", "-m", "kernels or traces"]
    }
    commands |= {
        f"{tool}-own-tests": [*base, "--tool", tool, *_OWN_TESTS] for tool in ("memcheck", "racecheck", "synccheck")
    }
    return {name: passes(command, out / f"{name}.log") for name, command in commands.items()}


def sanitizer_program(scratch: Path) -> Path:
    """The wheel keeps the program and its libraries apart. They are put in one folder, as the toolkit has them."""
    try:
        files = metadata.files("nvidia-cuda-sanitizer-api") or []
    except metadata.PackageNotFoundError:
        if found := shutil.which("compute-sanitizer"):
            return Path(found)
        raise FileNotFoundError("there is no compute-sanitizer: install nvidia-cuda-sanitizer-api") from None
    for file in files:
        if file.parent.name in ("bin", "lib"):
            shutil.copy(file.locate(), scratch / file.name)
    return scratch / "compute-sanitizer"


def passes(command: list[str], log: Path) -> bool:
    print(f"running {log.stem}", file=sys.stderr)
    with log.open("w") as output:
        try:
            subprocess.run(
                command, stdout=output, stderr=output, cwd=_ROOT, timeout=_TIMEOUT_SECONDS, check=True,
                env=os.environ | {"TOKENPLANE_TEST_GPU": "1"},
            )  # fmt: skip
        except subprocess.SubprocessError as error:
            print(error, file=output)
            return False
    return True
