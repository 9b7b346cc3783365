"""Where a server listens, whom it lets in, and its limits."""

import re

import attrs

from tokenplane import checks


@attrs.frozen(kw_only=True)
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = attrs.field(default=8000, validator=checks.integer(0, 65535))
    """0 takes a free one."""
    api_key: str | None = attrs.field(default=None, repr=False)
    max_body_bytes: int = attrs.field(default=4 << 20, validator=checks.integer())
    max_queue: int = attrs.field(default=256, validator=checks.integer(0))
    """The requests that are taken on beyond the engine's `max_num_seqs`."""
    step_timeout: float = attrs.field(default=300.0, validator=checks.number(0, 1e6, above=True))
    drain_timeout: float = attrs.field(default=30.0, validator=checks.number(0, 1e6))

    def __attrs_post_init__(self) -> None:
        # An empty key is most likely a variable that was never set, and must not open the server to all.
        valid = self.api_key is None or re.fullmatch("[!-~]+", self.api_key)
        checks.require(valid, "api_key must be one or more printable ASCII characters, with no spaces")
        checks.require(self.host, "host must be a name or an address: 0.0.0.0 means every interface")
