"""The parts of a run, and the command and the time limit of each of their steps."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from benchmarks.gpu.report import figures_path
from benchmarks.gpu.steps import Step

PART_SECONDS = 510
"""The time of one part, with the preparation. Stopping the last step leaves it under 9 minutes."""
_DIMENSION_SECONDS = 30
"""A dimension that needs more is reported as partly proven. The slowest takes the host alone about 10 seconds."""
_FEATURES = (
    "dense,int8,int4,affine,codebook,float8,reordered,tree,lora,recurrent,experts,head_linear,softcap,sinks,sampling,"
    "int8_kv,encoder"
)
_KERNEL_TESTS = ("tests/plugins/cuda/test_kernels.py", "tests/plugins/cuda/test_grouped_products.py")
_SAMPLING_TESTS = ("tests/plugins/cuda/test_sampling.py", "tests/plugins/cuda/test_scatter.py")
_PRODUCT_TESTS = ("tests/plugins/cuda/test_tiled_product.py", "tests/plugins/cuda/test_folding.py")
_ATTENTION_TESTS = ("tests/plugins/cuda/test_attention_splits.py", "tests/plugins/cuda/test_attention_wgmma.py")
_INT8_CACHE_TESTS = "tests/plugins/cuda/test_int8_cache.py"
_ENCODER_TESTS = "tests/plugins/cuda/test_encoder.py"
_WGMMA_PRODUCT_TESTS = "tests/plugins/cuda/test_wgmma_product.py"
_FORMAT_TESTS = "tests/plugins/cuda/test_general_formats.py"


@dataclass(frozen=True)
class Commands:
    """Makes the command lines of one run."""

    logs: Path
    rehearsal: bool
    keyword: str | None
    """pytest's -k, to run only some tests."""
    sanitizer: str | None

    def experiment(self, name: str, seconds: float, shown_lines: int) -> Step:
        command = [sys.executable, "-m", "benchmarks.gpu.experiments", name, str(figures_path(self.logs, name))]
        if self.rehearsal:
            command.append("--rehearse")
        return Step(name, command, seconds, shown_lines)

    def pytest(self, *files: str) -> list[str]:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *files]
        # No signal interrupts a wait in the driver, so only a thread can name the test whose kernel hangs.
        command += ["--timeout=90", "--timeout-method=thread"]
        return command + self._selection()

    def conform(self, name: str, envelope: str, *arguments: str) -> list[str]:
        command = [sys.executable, "-m", "tokenplane_engine", "conform", "--backend", "cuda", "--timeout", "120"]
        command += ["--report", str(self.logs / f"{name}.json"), "--html", str(self.logs / f"{name}.html")]
        command += ["--envelope", "small" if self.rehearsal else envelope]
        if self.rehearsal:
            command += ["--stand-in", "tests/plugins/cuda/stand_in.py"]
        return [*command, *arguments, *self._selection()]

    def sanitized(self, tool: str, command: list[str]) -> list[str]:
        if self.sanitizer is None:
            return command
        options = ["--tool", tool, "--error-exitcode", "9", "--launch-timeout", "120", "--print-limit", "20"]
        # The plugin expects some calls to fail, such as the one that counts a kernel's parameters.
        options += ["--report-api-errors", "no"]
        return [self.sanitizer, *options, *command]

    def _selection(self) -> list[str]:
        return ["-k", self.keyword] if self.keyword else []


def preparation(commands: Commands) -> list[Step]:
    """What comes before the first part. The first step fails if there is no GPU."""
    return [commands.experiment("machine", 40, shown_lines=8), commands.experiment("compile", 90, shown_lines=1)]


def _kernels(commands: Commands) -> list[Step]:
    return [
        Step("kernel-tests", commands.pytest(*_KERNEL_TESTS), 120),
        Step("product-tests", commands.pytest(*_PRODUCT_TESTS), 100),
        Step("attention-tests", commands.pytest(*_ATTENTION_TESTS, _INT8_CACHE_TESTS), 90),
        Step("encoder-tests", commands.pytest(_ENCODER_TESTS, "-m", "slow or not slow"), 25),
        Step("sampling-tests", commands.pytest(*_SAMPLING_TESTS, "-m", "slow or not slow"), 50),
        Step("offset-tests", commands.pytest("tests/plugins/cuda/test_far_offsets.py"), 60),
        Step("box-tests", commands.pytest("tests/plugins/cuda/test_boxes.py"), 60),
    ]


def _wgmma(commands: Commands) -> list[Step]:
    """A kernel that gives way to mma.sync fails these tests."""
    tests = commands.pytest(_WGMMA_PRODUCT_TESTS, "tests/plugins/cuda/test_attention_wgmma.py")
    return [Step("wgmma-tests", tests, 200), commands.experiment("speed-wgmma", 200, shown_lines=30)]


def _races(commands: Commands) -> list[Step]:
    return [commands.experiment("races", 240, shown_lines=12)]


def _experts(commands: Commands) -> list[Step]:
    return [commands.experiment("races-experts", 300, shown_lines=12)]


def _formats(commands: Commands) -> list[Step]:
    return [
        Step("format-tests", commands.pytest(_FORMAT_TESTS), 120),
        _envelope(commands, "formats", 200),
        commands.experiment("speed-formats", 160, shown_lines=34),
    ]


def _conformance(commands: Commands) -> list[Step]:
    required = [] if commands.keyword else ["--require", _FEATURES]  # A few tests give no verdict.
    float16 = ["--backend-option", "dtype=float16", "-m", "essential and not envelope"]
    return [
        Step("conformance", commands.conform("conformance", "small", *required), 380, shown_lines=30),
        Step("float16", commands.conform("float16", "small", *float16), 90),
    ]


def _envelope_kernels(commands: Commands) -> list[Step]:
    return [_envelope(commands, "kernels", 480)]


def _envelope_buffers(commands: Commands) -> list[Step]:
    return [
        _envelope(commands, "buffers", 240),
        _envelope(commands, "tables", 80),
        _envelope(commands, "traces", 160),
    ]


def _envelope_models(commands: Commands) -> list[Step]:
    return [
        _envelope(commands, "models", 160),
        _envelope(commands, "real_steps", 160),
        _envelope(commands, "search", 160),
    ]


def _envelope(commands: Commands, topic: str, seconds: float) -> Step:
    name = f"envelope-{topic}"
    arguments = [f"envelope/test_{topic}.py", "--dimension-seconds", str(_DIMENSION_SECONDS)]
    return Step(name, commands.conform(name, "whole", *arguments), seconds, shown_lines=16)


def _questions(commands: Commands) -> list[Step]:
    return [commands.experiment("questions", 60, shown_lines=3)]


def _speed(commands: Commands) -> list[Step]:
    return [commands.experiment("speed-1b", 160, shown_lines=24), commands.experiment("speed-8b", 310, shown_lines=24)]


def _decode(commands: Commands) -> list[Step]:
    return [commands.experiment("decode", 470, shown_lines=22)]


def _sanitizer(commands: Commands) -> list[Step]:
    tests = commands.pytest(*_KERNEL_TESTS, *_SAMPLING_TESTS, _FORMAT_TESTS, "tests/plugins/cuda/test_boxes.py")
    return [Step(tool, commands.sanitized(tool, tests), 155) for tool in ("memcheck", "racecheck", "synccheck")]


def _sanitizer_layers(commands: Commands) -> list[Step]:
    tests = commands.pytest(*_PRODUCT_TESTS, _WGMMA_PRODUCT_TESTS, *_ATTENTION_TESTS, _INT8_CACHE_TESTS, _ENCODER_TESTS)
    tools = {"layers-memory": "memcheck", "layers-hazards": "racecheck", "layers-barriers": "synccheck"}
    return [Step(name, commands.sanitized(tool, tests), 155) for name, tool in tools.items()]


def _sanitizer_suite(commands: Commands) -> list[Step]:
    steps = []
    for name, markers in (("memcheck-suite", "kernels or traces"), ("memcheck-envelope", "envelope")):
        suite = commands.conform(name, "small", "--in-process", "-m", markers)
        steps.append(Step(name, commands.sanitized("memcheck", suite), 235))
    return steps


PARTS: dict[str, Callable[[Commands], list[Step]]] = {
    "kernels": _kernels,
    "wgmma": _wgmma,
    "races": _races,
    "experts": _experts,
    "formats": _formats,
    "conformance": _conformance,
    "envelope-kernels": _envelope_kernels,
    "envelope-buffers": _envelope_buffers,
    "envelope-models": _envelope_models,
    "questions": _questions,
    "speed": _speed,
    "decode": _decode,
    "sanitizer": _sanitizer,
    "sanitizer-layers": _sanitizer_layers,
    "sanitizer-suite": _sanitizer_suite,
}


def find_sanitizer(scratch: Path) -> str:
    """The program from its wheel if that is installed, and else the toolkit's, to be found on the PATH."""
    try:
        files = metadata.files("nvidia-cuda-sanitizer-api") or []
    except metadata.PackageNotFoundError:
        return "compute-sanitizer"
    # The wheel keeps the program and its libraries apart. They are put in one folder, as the toolkit has them.
    for file in files:
        if file.parent.name in ("bin", "lib"):
            shutil.copy(file.locate(), scratch / file.name)
    return str(scratch / "compute-sanitizer")
