"""Chooses the device that a test runs on. The tests of sharding need several chips, also in a run on one."""

from collections.abc import Mapping
from typing import Any

import attrs

import tokenplane as tp
from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.rules import NotDeclared, needs
from tokenplane_conformance.running.messages import Case

_OPTION = "tensor_parallel_size"
_CHIPS = 2


class Claims:
    """At most one of its devices is open at a time, since they share a chip."""

    def __init__(
        self, backend: str | type[tp.Backend], options: Mapping[str, Any], tensor_parallel_size: int | None
    ) -> None:
        self.main = Claim(backend, options, tensor_parallel_size)
        """The device that was asked for."""
        self._pair: Claim | None = None
        self._why_no_pair = ""
        if _OPTION not in attrs.fields_dict(self.main.plugin.Options):
            self._why_no_pair = f"it has no option {_OPTION}"
        elif tensor_parallel_size or _OPTION in options:
            self._why_no_pair = "the run was limited to one chip"

    def for_test(self, case: Case) -> Claim:
        """Raises `NotDeclared` if the test needs several chips, and there is only one."""
        if case.family != "sharding" or self.main.capabilities.tensor_parallel_size > 1:
            if self._pair is not None:
                self._pair.close()
            return self.main
        needs(not self._why_no_pair, self._why_no_pair)
        self.main.close()
        if self._pair is None:
            self._pair = self._open_pair()
        return self._pair

    def close(self) -> None:
        if self._pair is not None:
            self._pair.close()
        self.main.close()

    def _open_pair(self) -> Claim:
        try:
            return Claim(self.main.backend, self.main.options, _CHIPS)
        except tp.UnsupportedError as error:
            self._why_no_pair = f"it does not open {_CHIPS} chips: {error}"
            raise NotDeclared(self._why_no_pair) from None
