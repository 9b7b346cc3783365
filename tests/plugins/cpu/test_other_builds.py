"""The conformance suite over builds that this machine does not use: sanitized, 16 lanes wide, and for Arm."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT
from tokenplane_cpu.native import usable_isas

HERE = Path(__file__).parent
PLUGIN = ROOT / "plugins/cpu"
OTHER_BUILD = f"{HERE / 'other_build.py'}:OtherBuild"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(3600),
    pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it builds on x86-64 Linux"),
]


def run(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def pip_install(target, *arguments):
    run(sys.executable, "-m", "pip", "install", "--quiet", "--target", target, *arguments)


def build(target, *definitions):
    pip_install(target, "--no-deps", PLUGIN, *(f"--config-settings=cmake.define.{entry}" for entry in definitions))
    return target / "tokenplane_cpu"


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    return build(tmp_path_factory.mktemp("sanitized"), "TOKENPLANE_SANITIZE=ON")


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


@pytest.mark.parametrize("isa", ["AVX512", "AVX512_VNNI"])
def test_the_avx512_source_conforms_over_mock_intrinsics(conform, tmp_path, isa):
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-ffp-contract=off", "-mfma", "-mf16c", "-Wno-psabi"]
    sources, library = PLUGIN.glob("native/*.cpp"), tmp_path / "kernels_portable.so"
    flags += ["-DTOKENPLANE_AVX512", f"-DTOKENPLANE_{isa}"]
    run("c++", *flags, f"-I{HERE / 'avx512_mock'}", *sources, "-o", library)
    report = conform(OTHER_BUILD, "--envelope=small", KERNELS=str(tmp_path), KERNELS_RAN_ON="mock")
    assert report["ran_on"] == "mock"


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


def test_the_neon_kernels_conform_under_qemu(conform, arm, tmp_path):
    python = ("qemu-aarch64", "-L", str(arm), str(arm / "usr/bin/python3"))
    version, site = run(*python, "-c", "import sys; print('%d.%d' % sys.version_info[:2])"), tmp_path / "site"
    parts = [ROOT / part for part in ("core", "engine", "plugins/reference", "tests/conformance")]
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, *parts)
    glibc = int(run(*python, "-c", "import os; print(os.confstr('CS_GNU_LIBC_VERSION').split('.')[1])"))
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, glibc + 1))]
    platforms = [f"--platform={tag}_aarch64" for tag in tags]
    pip_install(site, *platforms, f"--python-version={version}", "--only-binary=:all:", *tmp_path.glob("*.whl"))
    kernels = build(
        site, "CMAKE_SYSTEM_NAME=Linux", "CMAKE_SYSTEM_PROCESSOR=aarch64", "CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++"
    )
    environment = {"PYTHONPATH": str(site), "KERNELS": str(kernels), "KERNELS_RAN_ON": "emulator"}
    report = conform(OTHER_BUILD, "--in-process", "--timeout=1200", "--envelope=small", python=python, **environment)
    assert "neon" in report["capabilities"]["device_name"]
