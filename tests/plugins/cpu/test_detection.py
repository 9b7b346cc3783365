"""Which instruction sets the backend finds, on this processor, on emulated ones and on mocks."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.kernel_builds import PLUGIN
from tokenplane_cpu.native import ISAS, load

MOCKS = Path(__file__).parent / "detection_mock"
NEON, DOTPROD, I8MM = ["neon"], ["neon_dotprod", "neon"], ["neon_i8mm", "neon_dotprod", "neon"]

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="for x86-64 Linux")


def compile_detector(folder, compiler, *flags):
    sources = [MOCKS / "main.cpp", PLUGIN / "native/detection.cpp"]
    subprocess.run([compiler, "-std=c++17", "-static", *flags, *sources, "-o", folder / "detect"], check=True)
    return folder / "detect"


def detected(*command, **environment):
    """All but `portable`, which must be there."""
    *others, last = subprocess.check_output([*command, *ISAS], env=os.environ | environment, text=True).split()
    assert last == "portable"
    return others


def test_it_agrees_with_linux_about_this_processor():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "f16c"}
    avx512 = {*avx2, "avx512f", "avx512bw", "avx512dq", "avx512vl"}
    needs = {
        "portable": set(),
        "avx2": avx2,
        "avx2_vnni": {*avx2, "avx_vnni"},
        "avx512": avx512,
        "avx512_vnni": {*avx512, "avx512_vnni"},
    }
    expected = {isa for isa, needed in needs.items() if needed <= flags}
    assert {isa for isa in ISAS if load("portable").tp_can_run(isa.encode())} == expected


@pytest.fixture(scope="module")
def over_mock_cpuid(tmp_path_factory):
    return compile_detector(tmp_path_factory.mktemp("cpuid"), "c++", f"-I{MOCKS}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processor", "last_leaf", "last_subleaf", "features", "expected"),
    [
        ("Haswell", 13, 1, 0x10, ["avx2_vnni", "avx2"]),
        ("Haswell", 13, 1, 0xFFFFFFEF, ["avx2"]),
        ("Haswell", 13, 0, 0x10, ["avx2"]),
        ("Haswell", 6, 1, 0x10, ["avx2"]),
        ("Haswell,-xsave", 13, 1, 0x10, []),
        ("Nehalem", 13, 1, 0x10, []),
    ],
)
def test_avx_vnni_needs_its_bit_in_a_subleaf_that_exists_and_avx2(
    over_mock_cpuid, processor, last_leaf, last_subleaf, features, expected
):
    cpuid = {"LAST_LEAF": str(last_leaf), "SUBLEAF_0": str(last_subleaf), "SUBLEAF_1": str(features)}
    assert detected("qemu-x86_64", "-cpu", processor, over_mock_cpuid, **cpuid) == expected


@pytest.fixture(scope="module")
def for_arm_linux(tmp_path_factory):
    return compile_detector(tmp_path_factory.mktemp("linux"), "aarch64-linux-gnu-g++")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processor", "expected"), [("cortex-a53", NEON), ("a64fx", NEON), ("neoverse-n1", DOTPROD), ("max", I8MM)]
)
def test_linux_on_each_generation_of_arm(for_arm_linux, processor, expected):
    assert detected("qemu-aarch64", "-cpu", processor, for_arm_linux) == expected


@pytest.fixture(scope="module")
def over_mock_sysctl(tmp_path_factory):
    return compile_detector(tmp_path_factory.mktemp("macos"), "aarch64-linux-gnu-g++", "-D__APPLE__", f"-I{MOCKS}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "expected"),
    [({}, NEON), ({"DotProd": "1", "I8MM": "0"}, DOTPROD), ({"DotProd": "1", "I8MM": "1"}, I8MM)],
)
def test_macos_on_each_generation_of_arm(over_mock_sysctl, features, expected):
    names = {f"hw.optional.arm.FEAT_{feature}": value for feature, value in features.items()}
    assert detected("qemu-aarch64", over_mock_sysctl, **names) == expected
