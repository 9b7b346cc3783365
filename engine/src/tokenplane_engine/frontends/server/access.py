"""Decides who may use the server: it checks API keys, and the origins and hosts that keep web pages out."""

import hashlib
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.server.config import ServerConfig
from tokenplane_engine.frontends.server.request_record import record_of
from tokenplane_engine.frontends.server.responses import error_response

_CALLER = "tokenplane.caller"
_PORT = re.compile(r":[0-9]*$")


class AccessMiddleware:
    """Guards every path, known or not, before any body is read. Only `/health` needs no key."""

    def __init__(self, app: ASGIApp, config: ServerConfig, is_private: bool) -> None:
        """`is_private` says that the server listens on loopback."""
        self._app = app
        self._config = config
        self._digests = [hashlib.sha256(key.encode()).digest() for key in config.api_keys]
        self._is_private = is_private
        self._own_names = {"localhost", config.host.lower(), *config.allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                self._check(scope)
        except ApiError as error:
            record_of(scope).note_error(error)
            await error_response(scope["path"], error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check(self, scope: Scope) -> None:
        config = self._config
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        origin = headers.get("origin")
        # A page can point a name of its own at this address, and its requests then count as same-origin.
        checks_host = config.allowed_hosts or (self._is_private and not config.api_keys)
        if host and checks_host and not ("*" in config.allowed_hosts or self._is_own_host(host)):
            message = f"the host {host!r:.80} is not this server's: start the server with --allowed-hosts"
            raise ApiError(403, message, code="host_not_allowed")
        if not config.api_keys:
            if origin is not None and not self._allows_origin(origin.lower(), host):
                message = f"pages of {origin!r:.80} may not use this server: start it with --allowed-origins"
                raise ApiError(403, message, code="origin_not_allowed")
        elif scope["path"] != "/health":
            scope[_CALLER] = self._identify(headers)

    def _is_own_host(self, host: str) -> bool:
        name = _PORT.sub("", host).strip("[]").removesuffix(".")
        try:
            return name in self._own_names or ipaddress.ip_address(name).is_loopback or not self._is_private
        except ValueError:  # It is a name, and not an address.
            return False

    def _allows_origin(self, origin: str, host: str) -> bool:
        is_same = origin in (f"http://{host}", f"https://{host}") and self._is_own_host(host)
        return is_same or origin in self._config.allowed_origins or "*" in self._config.allowed_origins

    def _identify(self, headers: Headers) -> str:
        """Return the digest of the request's key. Anthropic's clients may send both headers, and one is enough."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        bearer = token if scheme.lower() == "bearer" else ""
        for key in (bearer, headers.get("x-api-key", "")):
            # Digests all have one length, so the time taken does not reveal the key's length either.
            digest = hashlib.sha256(key.encode("latin-1").strip()).digest()
            matches = [hmac.compare_digest(digest, known) for known in self._digests]
            if any(matches):
                return digest.hex()
        message = "the API key is missing or wrong: send it as Authorization: Bearer KEY, or as x-api-key: KEY"
        raise ApiError(401, message, code="invalid_api_key")


def caller_of(scope: Scope) -> str:
    """Return the digest of the request's API key, or an empty string if the server has no keys."""
    return str(scope.get(_CALLER, ""))
