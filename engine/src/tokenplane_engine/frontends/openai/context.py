"""Defines what a route is given, beside the body, to start a request."""

from collections.abc import Callable

import attrs

from tokenplane_engine.adapters.adapter import Adapter
from tokenplane_engine.llm import LLM
from tokenplane_engine.scheduling.sequence import RequestGroup


@attrs.frozen(kw_only=True)
class RequestContext:
    """Holds the model that a request has chosen, and who is waiting for the answer."""

    model: str
    """The served name of the model or the adapter."""
    llm: LLM
    lora: Adapter | None = None
    caller: str = ""
    """Requests share cached prefixes only with those of the same caller."""
    notify: Callable[[], object] | None = None
    """As in `LLM.submit`."""
    group: RequestGroup | None = None
    """The requests of one group get one share of the engine between them, and are served in order."""
