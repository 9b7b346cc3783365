"""What comes before any part: a description of the machine, and every kernel compiled."""

import multiprocessing
import os
import platform
import textwrap
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement

import tokenplane as tp
from benchmarks.gpu.in_place import projects
from tests.plugins.cuda.units import builds_for, every_unit, weight_units
from tokenplane_conformance.harness.formats import REAL_FORMATS
from tokenplane_cuda.cards import find_cards
from tokenplane_cuda.compiler import Unit, compile_unit, fingerprint
from tokenplane_cuda.disk_cache import DiskCache, default_folder

_MOST_COMPILERS = 16


def describe() -> dict[str, Any]:
    """The card, and the packages. No installer has checked their versions, so those out of range are marked."""
    packages = _package_versions()
    print(f"Python {platform.python_version()} on Linux {platform.release()}")
    print(textwrap.fill(", ".join(f"{name} {version}" for name, version in packages.items()), 120))
    with tp.open_device("cuda") as device:
        declared = device.capabilities
        print(f"{declared.device_name}; {declared.sdk_version}; {device.l2_state()}")
    print(f"Ran on: {declared.ran_on}")
    return {
        "device": declared.device_name,
        "sdk": declared.sdk_version,
        "ran_on": declared.ran_on,
        "packages": packages,
    }


def _package_versions() -> dict[str, str]:
    versions = {}
    for project in projects():
        for needed in map(Requirement, project["dependencies"]):
            if not needed.name.startswith("tokenplane"):
                versions[needed.name] = _version(needed)
    return versions


def _version(needed: Requirement) -> str:
    try:
        version = metadata.version(needed.name)
    except metadata.PackageNotFoundError:
        return "absent"
    return version if version in needed.specifier else f"{version} (not {needed.specifier})"


def compile_kernels(most: int | None) -> dict[str, Any]:
    """Fill the disk cache on all cores, so that no later step spends its time in NVRTC."""
    target = find_cards()[0].target()
    of_real_formats = [unit for unit in weight_units(REAL_FORMATS.values(), ["bfloat16"]) if builds_for(unit, target)]
    units = list(dict.fromkeys([*every_unit(target), *of_real_formats]))[:most]
    cache = DiskCache(default_folder())
    missing = [unit for unit in units if not cache.get(fingerprint(unit, target))]
    workers = min(_MOST_COMPILERS, os.cpu_count() or 1)
    # Spawned, since a fork of a process that has initialised the driver is not safe.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        for unit, cubin in zip(missing, pool.map(partial(_cubin, target=target), missing), strict=True):
            cache.put(fingerprint(unit, target), cubin)
    print(f"{len(units)} units for sm_{target}, of which {len(missing)} had to be compiled")
    return {"target": target, "units": len(units), "compiled": len(missing)}


def _cubin(unit: Unit, target: int) -> bytes:
    return compile_unit(unit, target).cubin
