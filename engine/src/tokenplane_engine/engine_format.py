"""Recognises the `config.json` of a built engine. Both the text readers and the checkpoint readers need to."""

from collections.abc import Mapping
from typing import Any

ENGINE_KEY = "tokenplane_engine"
"""The key of `config.json` under which an engine folder describes itself."""


def is_format_1(config: Mapping[str, Any]) -> bool:
    """Whether a `config.json` is that of an engine of format 1. Those were built with fewer checks, and must open."""
    record = config.get(ENGINE_KEY)
    return isinstance(record, dict) and record.get("format_version") == 1
