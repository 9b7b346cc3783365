"""Nothing that an older plugin could be shown is added without an entry. The additions go to a copy of core."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import tokenplane
from tests.contract.shown import RECORDS, problems
from tests.support.paths import ROOT


class Addition(NamedTuple):
    file: str
    old: str
    new: str
    named: str
    """What the failure must say."""
    entry: str = ""
    """The entries of the next version that allow it, if any can, one on each line."""


ALLOWED = {
    "kernel": Addition(
        "kernels/selection.py",
        "class TopK(",
        "class Sort(RowKernel):\n    x: Buffer\n\n\n@attrs.frozen(kw_only=True)\nclass TopK(",
        "Sort is new",
        'kernels.selection.Sort: _ROW_KERNEL | buffers("x")',
    ),
    "subclass of a kernel": Addition(
        "kernels/dense.py",
        "class Activation(",
        "class Transposed(Linear):\n    pass\n\n\n@attrs.frozen(kw_only=True)\nclass Activation(",
        "Transposed is new",
        "kernels.dense.Transposed: _VERSION_1[kernels.Linear]",
    ),
    "subclass of a nested value": Addition(
        "kernels/recurrent.py",
        "class StateKernel(",
        "class Forked(StateBatch):\n    pass\n\n\n@attrs.frozen(kw_only=True)\nclass StateKernel(",
        "Forked is new",
        "kernels.recurrent.Forked: _VERSION_1[kernels.StateBatch]",
    ),
    "field of a kernel": Addition(
        "kernels/attention.py",
        "    queries: Buffer\n",
        "    queries: Buffer\n    dropout: float = attrs.field(default=0.0, validator=checks.number(0))\n",
        "PagedAttention.dropout type is new",
        'kernels.PagedAttention: {"dropout": numbers(0)}',
    ),
    "field of a nested value": Addition(
        "kernels/attention.py",
        "    use: PageTableUse\n",
        "    use: PageTableUse\n    causal: bool = True\n",
        "PagedAttention.batch.causal accepts False, which is new, and needs an entry of a later version: "
        "core shows it to no one",
        'kernels.PagedBatch: {"causal": one_of(False)}',
    ),
    "field of a step": Addition(
        "tracing.py",
        "    kernels: tuple[Kernel, ...]\n",
        "    kernels: tuple[Kernel, ...]\n    repeats: int = 1\n",
        "Step.repeats type is new",
        'Step: {"repeats": integers(1)}',
    ),
    "optional buffer": Addition(
        "tracing.py",
        "    outputs: tuple[Buffer, ...]\n",
        "    outputs: tuple[Buffer | None, ...]\n",
        "Step.outputs type was `tuple[Buffer, ...]`",
        'Step: {"outputs": tuple_of(optional(instance(Buffer)))}',
    ),
    "purpose": Addition(
        "buffers.py",
        '    INPUT = "input"\n',
        '    EXPERTS = "experts"\n    INPUT = "input"\n',
        "Purpose.EXPERTS is new",
        'Purpose: {"value": one_of("experts")}',
    ),
    "table use": Addition(
        "paging.py",
        '    DECODE = "decode"\n',
        '    VERIFY = "verify"\n    DECODE = "decode"\n',
        "PageTableUse.VERIFY is new",
        'PageTableUse: {"value": one_of("verify")}',
    ),
    "activation": Addition(
        "kernels/dense.py",
        '"sigmoid")',
        '"sigmoid", "tanh")',
        "function accepts tanh, which is new, and needs an entry of a later version: core shows it to no one",
        'kernels.Activation: {"function": one_of("tanh")}\nkernels.Experts: {"function": one_of("tanh")}',
    ),
    "choice of a value of version 2": Addition(
        "kernels/experts.py",
        '"sigmoid"))',
        '"sigmoid", "softplus"))',
        "Experts.routing.scoring accepts softplus, which is new",
        'kernels.Routing: {"scoring": one_of("softplus")}',
    ),
    "bits": Addition(
        "quantization.py",
        "one_of((2, 3, 4, 5, 6, 8))",
        "one_of((2, 3, 4, 5, 6, 7, 8))",
        "QuantFormat.bits accepts 7, which is new",
        'QuantFormat: {"bits": one_of(7)}',
    ),
    "dtype": Addition(
        "buffers.py",
        '    "int32": np',
        '    "uint8": np.dtype(np.uint8),\n    "int32": np',
        "BufferSpec(rows).dtype accepts uint8, which is new",
        'BufferSpec: {"dtype": one_of("uint8")}',
    ),
    "wider range": Addition(
        "kernels/attention.py",
        "checks.integer(1, 2**31 - 1, optional=True)",
        "checks.integer(1, 2**40, optional=True)",
        "PagedAttention.window accepts 2147483648, which is new",
        'kernels.PagedAttention: {"window": integers(1, 2**40)}',
    ),
    "wider rule": Addition(
        "l2.py",
        "0 <= v <= 1",
        "0 <= v <= 2",
        "L2Policy.hit_ratio accepts 1.5, which is new",
        'L2Policy: {"hit_ratio": numbers(0, 2)}',
    ),
    "wider bounds": Addition(
        "kernels/lora.py",
        "MAX_LORA_RANK = 512",
        "MAX_LORA_RANK = 1024\nhigh_rank = property(lambda k: k.pages.ranks.spec.bounds.stop > 513)",
        "Lora.pages.ranks accepts bounds=range(0, 514), which is new, and needs an entry of a later version: "
        "core shows it to version 1",
        'kernels.Lora: {"high_rank": one_of(True)}',
    ),
}
OTHERS = {
    "dtype of one buffer": Addition(
        "kernels/recurrent.py",
        'dtypes=("float32",), purposes=(purpose,)',
        "purposes=(purpose,)",
        "GatedDelta.state accepts dtype=float16, which is new",
    ),
    "rank": Addition(
        "buffers.py",
        "len(self.shape)):",
        "len(self.shape)) and len(self.shape) != 3:",
        "BufferSpec(weight).shape accepts (5, 8, 2), which is new",
    ),
    "shapes that may differ": Addition(
        "kernels/attention.py",
        "self.value_cache, *shape,",
        "self.value_cache, *shape[:3], None,",
        "KVWrite.value_cache accepts shape=(5, 2, 6, 8), which is new",
    ),
    "looser check of version 2": Addition(
        "kernels/dense.py",
        "if self.weight.spec.quantization is not None:",
        "if False:",
        "HeadLinear.weight accepts quantization=int8, which is new, and needs an entry of a later version: "
        "core shows it to version 2",
    ),
    "output in place": Addition(
        "kernels/selection.py",
        '    _written = ("out", "probabilities")\n',
        '    _written = ("out", "probabilities")\n    _in_place = ("x",)\n',
        "TopK.probabilities accepts the buffer of x, which is new",
    ),
    "default": Addition(
        "l2.py", "default=0.8", "default=0.5", "L2Policy.hit_ratio default was `default 0.8` and is `default 0.5`"
    ),
    "argument": Addition("hookspecs.py", "def launch(kernel: Kernel", "def launch(kernel: Kernel, times: int", "times"),
    "narrowed entry": Addition(
        "catalogue.py",
        '"window": optional(integers(1, 2**31 - 1))',
        '"window": optional(integers(2))',
        "PagedAttention.window accepts 1 in version 1, but core now hides it",
    ),
}


@pytest.fixture
def core(tmp_path):
    return shutil.copytree(Path(tokenplane.__file__).parent, tmp_path / "tokenplane")


def edit(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1, f"{path.name} has changed: update this test's edit"
    path.write_text(text.replace(old, new))


def check(core):
    environment = os.environ | {"PYTHONPATH": str(core.parent)}
    command = [sys.executable, "-m", "tests.contract.shown"]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_all_that_is_newer_than_a_version_has_a_later_entry():
    assert problems() == []


def test_the_record_of_each_version_is_as_it_was_frozen():
    texts = {version: path.read_text(encoding="utf-8") for version, path in RECORDS.items()}
    assert {version: hashlib.sha256(text.encode()).hexdigest() for version, text in texts.items()} == {
        1: "100222934fee6b7a114673c5b5112fa4e897f461af9a8be0d52ed0cfb1daf6f4",
        2: "3f96cec55b8768c4c812077ebf96fd9194e42c3018b7d911e88e25e432fdebfc",
    }


@pytest.mark.parametrize("name", [*ALLOWED, *OTHERS])
def test_an_addition_with_no_entry_fails(core, name):
    addition = (ALLOWED | OTHERS)[name]
    edit(core / addition.file, addition.old, addition.new)
    done = check(core)
    assert done.returncode == 1
    assert addition.named in done.stderr


def enter(core, version, *additions):
    with (core / "catalogue.py").open("a") as catalogue:
        for entry in (line for addition in additions for line in addition.entry.splitlines()):
            kind, fields = entry.split(": ", 1)
            catalogue.write(f"ADDED_IN.setdefault({version}, {{}}).setdefault({kind}, {{}}).update({fields})\n")


@pytest.mark.parametrize("version", RECORDS)
def test_an_entry_in_a_recorded_version_is_no_way_round(core, version):
    addition = ALLOWED["wider rule"]
    edit(core / addition.file, addition.old, addition.new)
    enter(core, version, addition)
    assert f"core shows it to version {version}" in check(core).stderr


def test_the_additions_pass_with_their_entries_once_the_version_is_raised(core):
    for addition in ALLOWED.values():
        edit(core / addition.file, addition.old, addition.new)
    edit(
        core / "kernels/lora.py",
        '    _in_place = ("base",)\n',
        '    _in_place = ("base",)\n    high_rank = high_rank\n',
    )
    enter(core, 3, *ALLOWED.values())
    assert "Sort is new" in check(core).stderr
    edit(core / "versions.py", "CONTRACT_VERSION = 2", "CONTRACT_VERSION = 3")
    done = check(core)
    assert (done.returncode, done.stderr) == (0, "")
