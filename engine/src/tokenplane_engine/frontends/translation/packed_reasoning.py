"""Packs reasoning into the opaque strings that clients send back, so that the server need not store it.

The text is encoded, and not encrypted or signed: a client may write any reasoning that it likes anyway.
"""

import base64

_PREFIX = "tokenplane:"


def pack(reasoning: str) -> str:
    """Return the opaque form of `reasoning`."""
    return base64.b64encode((_PREFIX + reasoning).encode()).decode()


def unpack(packed: str) -> str:
    """Return the reasoning that `pack` was given, or "" if another provider made the string."""
    try:
        text = base64.b64decode(packed, validate=True).decode()
    except ValueError:
        return ""
    return text.removeprefix(_PREFIX) if text.startswith(_PREFIX) else ""
