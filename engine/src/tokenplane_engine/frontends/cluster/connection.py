"""Joins a Ray cluster, or starts a local one that listens on loopback alone and reaches out to nothing."""

import contextlib
import importlib.util
import logging
import os
import re
import secrets
import sys
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError, checks

_NEEDED = ("ray", "pyarrow", "pandas", "fastapi", "aiohttp", "grpc")
_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With no cluster, Ray takes the loopback address, and does not look for its own by a route to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Each of these would make Serve listen on every interface.
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Or under `uv run` each worker would install packages.
    "RAY_task_events_report_interval_ms": "0",  # Only the dashboard reads them, and they pile up in memory.
    "RAY_AUTH_MODE": "token",  # Or any user of this machine could run code as this one.
}
_OBJECT_STORE_BYTES = 256 << 20
"""The size of Ray's object store, which holds only requests and records. Its default is 30% of the memory."""


def require_ray() -> None:
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        raise UnsupportedError(f"--replicas needs Ray, and {missing[0]} is not installed: install tokenplane[ray]")


@contextlib.contextmanager
def connect(address: str | None, local_resources: Mapping[str, int]) -> Iterator[None]:
    """Join the cluster at `address`. With no address, start a local Ray with these resources, and end it afterwards."""
    require_ray()
    if address is not None and ("://" in address or address in ("", "local")):
        raise InvalidInputError(f"--ray-address takes HOST:PORT or auto, on a node of the cluster, not {address!r}")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with kept_private() if address is None else contextlib.nullcontext():
        import ray

        try:
            try:
                node = local_node(local_resources) if address is None else {}
                hook = {"worker_process_setup_hook": f"{__name__}.{parse_http_with_h11.__name__}"}
                ray.init(address or "local", runtime_env=hook, logging_level=logging.ERROR, log_to_driver=False, **node)
            except Exception as error:
                what = "start a local Ray" if address is None else f"join the Ray cluster at {address}"
                raise TokenplaneError(f"cannot {what}: {last_line(error)}") from error
            yield
        except ray.exceptions.RayError as error:
            raise TokenplaneError(f"Ray failed: {last_line(error)}") from error
        finally:
            ray.shutdown()


def parse_http_with_h11() -> None:
    """Make uvicorn use h11, as each of Ray's workers starts. httptools drops the body of a request with `Upgrade`."""
    from uvicorn.config import HTTP_PROTOCOLS

    HTTP_PROTOCOLS["auto"] = HTTP_PROTOCOLS["h11"]


@contextlib.contextmanager
def kept_private() -> Iterator[None]:
    """Keep the nodes that start in this block on loopback. Ray reads its switches on import, so this comes first."""
    checks.require("ray" not in sys.modules, "Ray is already imported, so a local one could not be kept private")
    os.environ.update(_LOCAL_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    # Even with the dashboard and usage statistics off, Ray starts the dashboard's process, which asks the
    # metadata addresses of three clouds where it runs. No switch stops that. If this name goes, the start fails.
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield


def local_node(resources: Mapping[str, int]) -> dict[str, Any]:
    """Return Ray's options for a node on this machine."""
    others = {"TPU": 0, **resources}  # Where it finds a TPU, Ray asks Google's metadata server about it.
    return {
        "num_cpus": others.pop("CPU"),
        "num_gpus": others.pop("GPU", 0),
        "resources": others,
        "object_store_memory": _OBJECT_STORE_BYTES,
        "include_dashboard": False,
    }


def last_line(error: BaseException | str) -> str:
    """Return the cause of one of Ray's errors, which hold whole tracebacks."""
    text = str(error).strip() or type(error).__name__
    return re.sub(r"^tokenplane\.errors\.\w+: ", "", text.splitlines()[-1])
