"""The API key."""

import hashlib
import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from tokenplane_engine.api.errors import ApiError
from tokenplane_engine.server.metrics import Metrics
from tokenplane_engine.server.responses import error_response


class RequireKey:
    """Guards every path but `/health`, known or not, before any body is read."""

    def __init__(self, app: ASGIApp, key: str, metrics: Metrics) -> None:
        self._app = app
        self._digest = hashlib.sha256(key.encode()).digest()
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health" or self._admits(scope):
            await self._app(scope, receive, send)
            return
        self._metrics.count(scope["path"], 401)
        message = "the API key is missing or wrong: send it as Authorization: Bearer KEY"
        await error_response(ApiError(401, message, code="invalid_api_key"))(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        # Digests have one length, so the time taken tells nothing of the key's either.
        return hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest) and scheme.lower() == b"bearer"
