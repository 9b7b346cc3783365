"""Holds a tool call while it is being read, and streams it once it is certain enough."""

from tokenplane_engine.frontends.openai.parsing.cursor import ParseError, Write
from tokenplane_engine.frontends.openai.tool_formats import Functions
from tokenplane_engine.frontends.openai.tool_parameters import Parameters

_NO_PARAMETERS = Parameters({})


class PendingCall:
    """Collects one call's name and arguments. It is announced once it has a name and its arguments have begun."""

    def __init__(self, functions: Functions, announce: Write, send_arguments: Write) -> None:
        self._functions = functions
        self._announce = announce
        self._send_arguments = send_arguments
        self.name = ""
        self.arguments: list[str] = []
        self._last_brace = ""  # It is held back, since a model may close its arguments too early.
        self.is_announced = False
        self.is_marked = False
        """Whether a marker shows that it is meant as a call."""
        self.closers: set[str] = set()
        """The closing tags or fences of the wrappers around it."""

    @property
    def parameters(self) -> Parameters:
        """The parameters of the function that is called, or none if it is unknown."""
        return self._functions.get(self.name, _NO_PARAMETERS)

    def set_name(self, name: str) -> None:
        """Set the function's name, or raise `ParseError` if it is not plausible.

        A marked call of an unknown function is passed on, so that the client can tell the model its mistake.
        """
        if name not in self._functions:
            name = name.strip().removeprefix("functions.").removesuffix(".call")
        is_plausible = self.is_marked and any(character.isalnum() for character in name)
        if not (name in self._functions or is_plausible):
            raise ParseError
        self.name = name

    def write(self, text: str) -> None:
        """Add to the arguments' JSON. A closing brace at the end is held back."""
        text = self._last_brace + text
        self._last_brace = "}" if text.endswith("}") else ""
        self._send(text.removesuffix("}"))

    def reopen(self) -> None:
        """Take back the brace that closed the arguments, so that another may follow."""
        self._last_brace = ""
        if "".join(self.arguments[:3]) != "{":
            self._send(", ")

    def close(self, rest: str = "") -> None:
        """End the arguments with the brace that was held back, followed by `rest`."""
        self._send(self._last_brace + rest)

    def _send(self, text: str) -> None:
        self.arguments.append(text)
        if self.is_announced:
            self._send_arguments(text)
        elif self.name:
            self.is_announced = True
            self._announce(self.name)
            self._send_arguments("".join(self.arguments))
