"""The API over HTTP. It needs the extra `serve`."""

from tokenplane import UnsupportedError

try:
    from tokenplane_engine.server.app import create_app
    from tokenplane_engine.server.config import ServerConfig
    from tokenplane_engine.server.process import run_server
except ModuleNotFoundError as error:
    raise UnsupportedError(f"the server needs {error.name}: install tokenplane[serve]") from error

__all__ = ["ServerConfig", "create_app", "run_server"]
