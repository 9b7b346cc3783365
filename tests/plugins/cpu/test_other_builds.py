"""Builds that this machine does not use: sanitized, by Clang, for instructions that it may lack, and for Arm."""

import functools
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.inner_loops import disassemble, inner_loops
from benchmarks.kernel_builds import PLUGIN, TOOLCHAINS, build_kernels
from tests.support.paths import ROOT
from tokenplane_cpu.native import usable_isas

HERE = Path(__file__).parent
OTHER_BUILD = f"{HERE / 'other_build.py'}:OtherBuild"
PRODUCT_TESTS = ("--envelope=small", "kernels/test_quantized.py")
ARM_PROCESSORS = {"neon": "cortex-a53", "neon_dotprod": "neoverse-n1", "neon_i8mm": "max,sve=off,pauth=off"}
"""For each instruction set, a model of qemu's on which it is the best."""
LEAST_PRODUCTS_AN_INSTRUCTION = {
    "avx512_vnni": (8.5, 19, 25),
    "avx2_vnni": (4, 9, 11),
    "neon": (2.6, 2.1, 2.4),
    "neon_dotprod": (2.6, 4.9, 7),
    "neon_i8mm": (2.6, 5.6, 8.4),
}
"""In a full tile, for bfloat16, int8 and int4 weights: a little under the figures of docs/cpu.md."""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(3600),
    pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it builds on x86-64 Linux"),
]


def run(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def pip_install(target, *arguments):
    run(sys.executable, "-m", "pip", "install", "--quiet", "--target", target, *arguments)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Gives the folder of a toolchain's libraries. A warning fails the build."""

    @functools.cache
    def build(toolchain):
        return build_kernels(tmp_path_factory.mktemp(toolchain), *TOOLCHAINS[toolchain], "CMAKE_CXX_FLAGS=-Werror")

    return build


def product_bits(python=(sys.executable,), **environment):
    return json.loads(subprocess.check_output([*python, HERE / "product_bits.py"], env=os.environ | environment))


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    return build_kernels(tmp_path_factory.mktemp("sanitized"), "TOKENPLANE_SANITIZE=ON")


@pytest.mark.parametrize("isa", usable_isas())
def test_the_kernels_are_clean_under_address_and_undefined_behaviour_sanitizers(conform, sanitized, isa):
    assert b"__asan_report_load" in (sanitized / f"kernels_{isa}.so").read_bytes()
    report = conform(
        OTHER_BUILD,
        *(f"--backend-option={option}" for option in (f"isa={isa}", "huge_pages=false", "threads=3")),
        KERNELS=str(sanitized),
        KERNELS_RAN_ON="hardware",
        LD_PRELOAD=" ".join(run("c++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")),
        ASAN_OPTIONS="detect_leaks=0",  # Python itself leaks at exit.
    )
    assert report["counts"]["failed"] == 0


@pytest.mark.parametrize("isa", usable_isas())
def test_clangs_kernels_conform(conform, built, isa):
    assert b"clang version" in (built("clang") / f"kernels_{isa}.so").read_bytes()
    envelope = "whole" if isa == usable_isas()[0] else "small"
    options = (f"--backend-option=isa={isa}", f"--envelope={envelope}")
    report = conform(OTHER_BUILD, *options, KERNELS=str(built("clang")), KERNELS_RAN_ON="hardware")
    assert isa in report["capabilities"]["device_name"]


def test_an_instruction_set_that_the_compiler_does_not_know_is_left_out(tmp_path):
    compiler = tmp_path / "old-c++"
    # It compiles the kernels from an empty file, which is quick.
    compiler.write_text(
        """#!/bin/bash
        [[ "$*" == *-mavxvnni* ]] && exit 1
        exec c++ "${@/%*\\/native\\/*.cpp/$0.cpp}"
        """
    )
    compiler.chmod(0o755)
    Path(f"{compiler}.cpp").touch()
    folder = build_kernels(tmp_path / "site", f"CMAKE_CXX_COMPILER={compiler}")
    isas = {library.stem.removeprefix("kernels_") for library in folder.glob("*.so")}
    assert isas == {"portable", "avx2", "avx512", "avx512_vnni"}


@pytest.fixture(scope="module")
def over_mock_avx512(tmp_path_factory):
    """Gives the environment in which `OtherBuild` runs the source of a kind of AVX-512 over mock intrinsics."""

    @functools.cache
    def build(isa):
        folder = tmp_path_factory.mktemp(isa)
        flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-ffp-contract=off", "-mfma", "-mf16c", "-Wno-psabi"]
        flags += ["-DTOKENPLANE_AVX512", f"-DTOKENPLANE_{isa.upper()}", f"-I{HERE / 'avx512_mock'}"]
        run("c++", *flags, *PLUGIN.glob("native/*.cpp"), "-o", folder / "kernels_portable.so")
        return {"KERNELS": str(folder), "KERNELS_RAN_ON": "mock"}

    return build


@pytest.mark.parametrize("isa", ["avx512", "avx512_vnni"])
def test_the_avx512_source_conforms_over_mock_intrinsics(conform, over_mock_avx512, isa):
    assert conform(OTHER_BUILD, "--envelope=small", **over_mock_avx512(isa))["ran_on"] == "mock"


@pytest.fixture(scope="module")
def bits_of_dot_products(over_mock_avx512):
    """Integer sums are exact, so every instruction set with a dot product must give these bits."""
    return product_bits(**over_mock_avx512("avx512_vnni"))


def emulating_avx_vnni(kernels, folder):
    """The environment in which `OtherBuild` runs that library, which it takes for the portable one."""
    shutil.copy(kernels / "kernels_avx2_vnni.so", folder / "kernels_portable.so")
    run("c++", "-O2", "-shared", "-fPIC", HERE / "avx_vnni_emulator.cpp", "-o", folder / "emulator.so")
    return {"KERNELS": str(folder), "KERNELS_RAN_ON": "emulator", "KERNELS_EMULATOR": str(folder / "emulator.so")}


def test_the_avx_vnni_products_conform_with_their_instruction_emulated(conform, built, tmp_path):
    report = conform(OTHER_BUILD, *PRODUCT_TESTS, features=(), **emulating_avx_vnni(built("gcc"), tmp_path))
    assert report["counts"]["passed"] > 100


@pytest.mark.parametrize("toolchain", ["gcc", "clang"])
def test_avx_vnni_has_the_bits_of_the_other_dot_products(built, bits_of_dot_products, tmp_path, toolchain):
    assert product_bits(**emulating_avx_vnni(built(toolchain), tmp_path)) == bits_of_dot_products


@pytest.mark.parametrize("toolchain", ["gcc", "clang"])
def test_avx_vnni_never_has_the_encoding_of_avx512(built, toolchain):
    listing = run("objdump", "--disassemble", "--insn-width=15", built(toolchain) / "kernels_avx2_vnni.so")
    instructions = [line.split("\t")[1:] for line in listing.splitlines() if line.count("\t") == 2]
    assert {code[:2] for code, text in instructions if "vpdpbusd" in text} == {"c4"}  # VEX's first byte.
    assert [text for code, text in instructions if code.startswith("62")] == []  # EVEX's.


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    """A folder with Debian's arm64 Python unpacked in it. The system's own packages are not touched."""
    for tool in ("apt-get", "aarch64-linux-gnu-g++", "qemu-aarch64"):
        assert shutil.which(tool), f"{tool} is missing: on Debian, install g++-aarch64-linux-gnu and qemu-user"
    root = tmp_path_factory.mktemp("arm64")
    for folder in ("apt/lists/partial", "apt/archives/partial"):
        (root / folder).mkdir(parents=True)
    (root / "apt/status").touch()
    settings = {
        "APT::Architecture": "arm64", "APT::Architectures": "arm64", "APT::Sandbox::User": "root",
        "Dir::State": root / "apt", "Dir::State::status": root / "apt/status", "Dir::Cache": root / "apt",
    }  # fmt: skip
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    run(*apt, "update")
    run(*apt, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6")
    for package in root.glob("apt/archives/*.deb"):
        run("dpkg-deb", "--extract", package, root)
    return root


@pytest.fixture(scope="module")
def arm_site(arm, tmp_path_factory):
    """A folder with the packages that the suite needs, for that Python."""
    python, wheels, site = emulated_python(arm, "neon"), *map(tmp_path_factory.mktemp, ("wheels", "site"))
    version = run(*python, "-c", "import sys; print('%d.%d' % sys.version_info[:2])")
    parts = [ROOT / part for part in ("core", "engine", "plugins/reference", "tests/conformance")]
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", wheels, *parts)
    glibc = int(run(*python, "-c", "import os; print(os.confstr('CS_GNU_LIBC_VERSION').split('.')[1])"))
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, glibc + 1))]
    platforms = [f"--platform={tag}_aarch64" for tag in tags]
    pip_install(site, *platforms, f"--python-version={version}", "--only-binary=:all:", *wheels.glob("*.whl"))
    return site


def emulated_python(arm, isa):
    return ("qemu-aarch64", "-cpu", ARM_PROCESSORS[isa], "-L", str(arm), str(arm / "usr/bin/python3"))


@pytest.fixture
def under_qemu(arm, arm_site, built):
    """Gives the Python and the environment that run a toolchain's libraries on a processor for an instruction set."""

    def settings(toolchain, isa):
        kernels = built(toolchain)
        environment = {"PYTHONPATH": f"{arm_site}:{kernels.parent}", "KERNELS": str(kernels)}
        return {"python": emulated_python(arm, isa), "KERNELS_RAN_ON": "emulator", **environment}

    return settings


@pytest.mark.parametrize(
    ("toolchain", "isa", "whole_suite"),
    [
        ("gcc-arm", "neon", True),
        ("gcc-arm", "neon_dotprod", False),
        ("gcc-arm", "neon_i8mm", False),
        ("clang-arm", "neon_i8mm", False),
    ],
)
def test_the_arm_kernels_conform_under_qemu(conform, under_qemu, toolchain, isa, whole_suite):
    """A variant differs from `neon` only in its products. The backend chooses the instruction set itself."""
    run_suite = functools.partial(conform, OTHER_BUILD, "--in-process", "--timeout=1200", **under_qemu(toolchain, isa))
    report = run_suite("--envelope=small") if whole_suite else run_suite(*PRODUCT_TESTS, features=())
    assert f", {isa}, " in report["capabilities"]["device_name"]
    assert report["counts"]["passed"] > 100


@pytest.mark.parametrize("toolchain", ["gcc-arm", "clang-arm"])
@pytest.mark.parametrize("isa", ARM_PROCESSORS)
def test_arm_has_the_bits_of_the_other_dot_products(under_qemu, bits_of_dot_products, toolchain, isa):
    assert product_bits(**under_qemu(toolchain, isa)) == bits_of_dot_products


@pytest.mark.parametrize("toolchain", TOOLCHAINS)
def test_the_inner_loops_are_mostly_products_and_keep_their_sums_in_registers(built, toolchain):
    for isa in ARM_PROCESSORS if toolchain.endswith("arm") else ("avx2_vnni", "avx512_vnni"):
        loops = inner_loops(built(toolchain) / f"kernels_{isa}.so")
        for weights, least in zip(("bfloat16", "int8", "int4"), LEAST_PRODUCTS_AN_INSTRUCTION[isa], strict=True):
            _, full_tile = loops[weights]
            assert full_tile.products_per_instruction >= least, (isa, weights)
            assert full_tile.spills <= 2, (isa, weights)  # A group's two scales may wait on the stack.


@pytest.mark.parametrize("toolchain", ["gcc-arm", "clang-arm"])
def test_i8mm_multiplies_four_rows_or_more_with_its_matrix_instruction(built, toolchain):
    functions = disassemble(built(toolchain) / "kernels_neon_i8mm.so")
    for rows in range(4, 9):
        tiles = [code for name, code in functions.items() if "Dot" in name and f"::multiply<{rows}" in name]
        assert len(tiles) == 3  # int8, int4, and the expansion of any other format.
        assert all(any(text.startswith("usmmla") for text in code.values()) for code in tiles)
