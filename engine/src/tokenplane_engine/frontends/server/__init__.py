"""Serves the API over HTTP. It needs the extra `serve`."""

import importlib.util

from tokenplane import UnsupportedError

for _package in ("fastapi", "prometheus_client", "uvicorn"):
    if importlib.util.find_spec(_package) is None:
        raise UnsupportedError(f"the server needs {_package}: install tokenplane[serve]")
