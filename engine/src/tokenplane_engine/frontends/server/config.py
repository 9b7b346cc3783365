"""Defines the server's settings: where it listens, whom it lets in, and its limits."""

import ipaddress
import re
import socket
from collections.abc import Iterable
from typing import Any

import attrs

from tokenplane import InvalidInputError, checks

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")
_HOST = re.compile(r"(?P<name>\*|[a-z0-9._-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")
LOG_LEVELS = ("debug", "info", "warning", "error")
LOG_FORMATS = ("text", "json")


def _lower(text: str) -> str:
    return text.lower()


def _split_commas(given: Iterable[str]) -> list[str]:
    return [item.strip().lower() for items in given for item in items.split(",")]


def _as_origins(given: Iterable[str]) -> tuple[str, ...]:
    """Spell origins as browsers send them."""
    origins = [origin.removesuffix("/") for origin in _split_commas(given)]
    for origin in origins:
        checks.require(_ORIGIN.fullmatch(origin), f"an allowed origin is * or like https://example.com, not {origin!r}")
    return tuple(_DEFAULT_PORT.sub(r"\1\2", origin) for origin in origins)


def _as_hosts(given: Iterable[str]) -> tuple[str, ...]:
    """Keep only the names, since a proxy or a tunnel may change the port."""
    names = []
    for host in _split_commas(given):
        match = _HOST.fullmatch(host)
        if not match:
            raise InvalidInputError(f"an allowed host is * or like example.com, not {host!r}")
        names.append(match["name"].strip("[]").removesuffix("."))
    return tuple(names)


@attrs.frozen(kw_only=True)
class ServerConfig:
    """Holds the settings of the HTTP server, apart from those of the model that it serves."""

    host: str = "127.0.0.1"
    port: int = attrs.field(default=8000, validator=checks.integer(0, 65535))
    """0 picks a free port."""
    api_keys: tuple[str, ...] = attrs.field(default=(), repr=False)
    allowed_origins: tuple[str, ...] = attrs.field(default=(), converter=_as_origins)
    allowed_hosts: tuple[str, ...] = attrs.field(default=(), converter=_as_hosts)
    max_body_bytes: int = attrs.field(default=4 << 20, validator=checks.integer())
    max_picture_bytes: int = attrs.field(default=32 << 20, validator=checks.integer(0))
    """How many bytes of base64 a body may have beyond `max_body_bytes`, if the model takes pictures."""
    max_queue: int = attrs.field(default=256, validator=checks.integer(0))
    """How many requests are accepted beyond the engine's `max_num_seqs`."""
    client_timeout: float = attrs.field(default=60.0, validator=checks.number(0, 1e6, above=True))
    """How long a client may take over a request's headers, over its body, or to read more of a response."""
    step_timeout: float = attrs.field(default=300.0, validator=checks.number(0, 1e6, above=True))
    drain_timeout: float = attrs.field(default=30.0, validator=checks.number(0, 1e6))
    log_level: str = attrs.field(default="info", converter=_lower)
    log_format: str = attrs.field(default="text", converter=_lower)

    def __attrs_post_init__(self) -> None:
        for name, choices in (("log_level", LOG_LEVELS), ("log_format", LOG_FORMATS)):
            value = getattr(self, name)
            checks.require(value in choices, f"{name} must be one of {', '.join(choices)}, not {value!r}")
        # An empty key is most likely a variable that was never set, and must not open the server to all.
        valid = all(re.fullmatch("[!-~]+", key) for key in self.api_keys)
        checks.require(valid, "api_key must be one or more printable ASCII characters, with no spaces")
        checks.require(self.host, "host must be a name or an address: 0.0.0.0 means every interface")

    def address(self) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
        """Look up where to listen. IPv4 is preferred."""
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return family, address

    def is_private(self) -> bool:
        """Return whether only this machine can reach the server."""
        return ipaddress.ip_address(self.address()[1][0]).is_loopback
