"""The kinds of expected failure."""


class TokenplaneError(Exception):
    """An expected failure. Its message names the cause and, where there is one, the remedy."""


class _Refusal(TokenplaneError):
    """Its message quotes input, which may be of any length. The cause is at its start, and the remedy at its end."""

    def __str__(self) -> str:
        text = super().__str__()
        return text if len(text) <= 1000 else f"{text[:700]} [...] {text[-250:]}"


class InvalidInputError(_Refusal, ValueError):
    """A value breaks a rule, whatever the backend. Nothing was changed."""


class UnsupportedError(_Refusal):
    """The request is well formed, but this backend or this release cannot do it."""


class OutOfMemoryError(TokenplaneError):
    """There is too little memory. The device is still usable."""


class DeviceLostError(TokenplaneError):
    """The device can do no more work. Only closing it is still allowed."""


class PluginError(TokenplaneError):
    """A backend or an extension is missing, broken, or has no usable device."""
