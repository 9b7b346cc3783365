"""Acts on what the user enters: answers a message, or runs a slash command."""

import re
from collections.abc import Callable

from tokenplane import InvalidInputError, UnsupportedError, checks
from tokenplane_engine.frontends.cli.answering import note, printable, stream_answer
from tokenplane_engine.frontends.cli.chat import settings
from tokenplane_engine.frontends.cli.chat.conversation import Conversation
from tokenplane_engine.frontends.cli.chat.picture_file import picture_part
from tokenplane_engine.frontends.cli.options import SAMPLING_NAMES
from tokenplane_engine.llm import LLM
from tokenplane_engine.params import SamplingParams

_COMMAND = re.compile(r"(/[\w?-]*)(?:\s+(.*))?", re.DOTALL)
"""A slash and one word, then the argument. A pasted `/usr/bin/env` or `/* comment */` is no command."""
_DOUBLED_SLASH = re.compile(r"//+[^\s/]")
"""The start of a message whose first slash only says that it is no command. `// comment` keeps both."""

HELP = """\
/set               Show the sampling settings.
/set NAME VALUE    Change one. The value `default` resets it.
/system            Show the system message.
/system TEXT       Replace it. The text `default` removes it.
/image FILE        Add a picture to the next message.
/clear             Forget the conversation, but not the system message.
/help              Show this list.
/bye, /exit        Leave.
//TEXT             Send /TEXT as a message.

Enter              Send the message. A pasted text is one message.
Alt-Enter          Start a new line.
Up, Down, Ctrl-R   Recall or search what you typed before.
Ctrl-C             Clear what you have typed, or stop the answer.
Ctrl-D             Leave."""


class Session:
    """One run of the chat: its conversation and its sampling settings."""

    def __init__(self, llm: LLM, params: SamplingParams, *, system: str | None, lora: str | None) -> None:
        self.is_open = True
        self._llm = llm
        self._params = params
        self._lora = lora
        self._conversation = Conversation(llm, system)
        self._commands: dict[str, Callable[[str], None]] = {
            "/set": self._set,
            "/system": self._system,
            "/image": self._image,
            "/clear": self._clear,
            "/help": self._help,
            "/bye": self._leave,
            "/exit": self._leave,
        }

    def enter(self, text: str) -> None:
        """Act on a message or a command. If it is refused, say why, and let the chat go on."""
        text = _trim(text)
        try:
            if command := _COMMAND.fullmatch(text):
                self._run(command[1], command[2] or "")
            elif _DOUBLED_SLASH.match(text):
                self._answer(text[1:])
            elif text:
                self._answer(text)
        except (InvalidInputError, UnsupportedError) as error:
            note(f"error: {error}")

    def _answer(self, text: str) -> None:
        conversation = self._conversation
        message = conversation.compose(text)
        prompt, dropped = conversation.fit(message, self._params.max_tokens)
        if dropped:
            turns = "turn" if dropped == 1 else f"{dropped} turns"
            note(f"[the context of {conversation.max_length:,} tokens is full: dropped the oldest {turns}]")
        pieces = []

        def show(piece: str) -> None:
            pieces.append(piece)
            print(printable(piece), end="", flush=True)

        try:
            result = stream_answer(self._llm, prompt, self._params, self._lora, show)
        except KeyboardInterrupt:
            note("[stopped]")
            if not pieces:
                return
        else:
            output = result.outputs[0]
            length = len(result.prompt_token_ids) + len(output.token_ids)
            if output.finish_reason == "length" and length >= conversation.max_length:
                note(f"[the answer was cut off at the end of the context of {conversation.max_length:,} tokens]")
        conversation.add_turn(message, "".join(pieces), dropped=dropped)

    def _run(self, name: str, argument: str) -> None:
        if name not in self._commands:
            raise InvalidInputError(
                f"unknown command {name:.40}: /help lists the commands, and /{name:.40} sends it as a message"
            )
        self._commands[name](argument)

    def _set(self, argument: str) -> None:
        if not argument:
            note("\n".join(settings.describe(self._params, name) for name in SAMPLING_NAMES))
            return
        name, value = settings.split(argument)
        if value:
            self._params = settings.change(self._params, name, value)
        note(settings.describe(self._params, name))

    def _system(self, argument: str) -> None:
        if not argument:
            note(self._conversation.system or "[no system message is set]")
        elif argument == settings.DEFAULT:
            self._conversation.set_system(None)
            note("[the system message is removed]")
        else:
            self._conversation.set_system(argument)
            note("[the system message is set]")

    def _image(self, argument: str) -> None:
        checks.require(argument, "/image takes the name of a file")
        self._conversation.attach(picture_part(argument))
        note("[the picture goes with your next message]")

    def _clear(self, argument: str) -> None:
        checks.require(not argument, "/clear takes no argument")
        self._conversation.clear()
        note("[the conversation is forgotten]")

    def _help(self, _argument: str) -> None:
        note(HELP)

    def _leave(self, argument: str) -> None:
        checks.require(not argument, "/bye and /exit take no argument")
        self.is_open = False


def _trim(text: str) -> str:
    """Remove the space around a text. The first of several lines keeps its indent, as pasted code needs."""
    text = text.rstrip().lstrip("\n")
    return text if "\n" in text else text.lstrip()
