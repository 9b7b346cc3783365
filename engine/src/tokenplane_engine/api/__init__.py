"""OpenAI's API as functions from JSON to JSON. The server and batch jobs both stand on it."""

from tokenplane_engine.api.call import Call
from tokenplane_engine.api.errors import ApiError
from tokenplane_engine.api.schema import parse_json
from tokenplane_engine.api.service import ROUTES, Service, ServiceConfig

__all__ = ["ROUTES", "ApiError", "Call", "Service", "ServiceConfig", "parse_json"]
