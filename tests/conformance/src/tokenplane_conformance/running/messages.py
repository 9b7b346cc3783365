"""What passes between pytest's process and the one that holds the device."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

import attrs

from tokenplane_conformance.running.catalogue import DIMENSION_SECONDS, ENVELOPES


@attrs.frozen(kw_only=True)
class Envelope:
    """How far the tests of real sizes go."""

    name: str = attrs.field(default="whole", validator=attrs.validators.in_(ENVELOPES))
    seconds: float = DIMENSION_SECONDS
    """The time that one dimension may take."""

    @property
    def is_small(self) -> bool:
        return self.name == "small"

    def within(self, timeout: float) -> "Envelope":
        """A dimension stops long before its test would be taken to hang, since its last size may overrun."""
        return attrs.evolve(self, seconds=min(self.seconds, timeout / 3))


@attrs.frozen(kw_only=True)
class Target:
    """What is tested, and how."""

    backend: str
    """NAME or NAME:INDEX; or MODULE:CLASS or FILE.py:CLASS, for one that is not installed."""
    options: Mapping[str, Any] = attrs.Factory(dict)
    tensor_parallel_size: int | None = None
    """The chips that every test runs on. None: the backend's default, and two for the tests of sharding."""
    seed: int = 0
    stand_in: str | None = None
    """A Python file that puts an emulator or a mock in place of a missing device."""
    envelope: Envelope = Envelope()

    def command(self, *selectors: str) -> str:
        """The command that runs those tests again."""
        words = ["tokenplane", "conform", "--backend", self.backend]
        for name, value in self.options.items():
            words += ["--backend-option", f"{name}={json.dumps(value)}"]
        words += ["--tensor-parallel-size", str(self.tensor_parallel_size)] if self.tensor_parallel_size else []
        words += ["--seed", str(self.seed)] if self.seed else []
        words += ["--stand-in", self.stand_in] if self.stand_in else []
        if any(selector.startswith("envelope") for selector in selectors):
            words += ["--envelope", "small"] if self.envelope.is_small else []
            words += (
                ["--dimension-seconds", f"{self.envelope.seconds:g}"]
                if self.envelope.seconds > DIMENSION_SECONDS
                else []
            )
        return shlex.join([*words, *selectors])


@attrs.frozen(kw_only=True)
class Opening:
    """How opening the backend went."""

    state: str
    """"usable", "unavailable" (no device), "broken", or "refused" (a bad name or option)."""
    reason: str = ""
    capabilities: Mapping[str, Any] = attrs.Factory(dict)
    precision: str = ""
    distribution: str = ""
    contract_version: int | None = None
    core_defaults: tuple[str, ...] = ()
    """The families that the backend leaves to core."""
    uses_the_host: bool = False
    """Its memory and cores are the host's, so two processes can each have a device."""


@attrs.frozen(kw_only=True)
class Case:
    """One test."""

    id: str
    """Its path within the suite, function and parameters. It is the same for every backend."""
    function: str
    parameters: Mapping[str, Any]
    feature: str
    essential: bool
    """The `native` verdict needs it to pass with no fallback."""

    @property
    def family(self) -> str:
        return self.id.partition("/")[0]

    @property
    def module(self) -> str:
        return "tokenplane_conformance.suite." + self.id.partition(".py::")[0].replace("/", ".")


@attrs.frozen(kw_only=True)
class Reach:
    """How far one dimension was proven."""

    target: int
    """The last size of the whole envelope, within the backend's declared limits."""
    proven: int = 0
    """The largest size that the backend itself got right."""
    declined: tuple[int, ...] = ()
    """The sizes that it left to the fallback backend."""


@attrs.frozen(kw_only=True)
class Outcome:
    status: str
    message: str = ""
    cause: str = ""
    """Of a failure: "rule", "error", "lost", "crash" or "hang"."""
    fallbacks: tuple[str, ...] = ()
    seconds: float = 0.0
    reach: Reach | None = None
    needs_new_process: bool = False
    """The device was lost. A driver may then refuse all work until its process ends."""
