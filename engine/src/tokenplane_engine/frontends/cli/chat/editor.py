"""The line editor in which messages are typed and pasted."""

import sys

from prompt_toolkit import PromptSession
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout.processors import TabsProcessor
from prompt_toolkit.output import create_output

from tokenplane_engine.frontends.cli.chat.history import PrivateHistory, history_path

_SPACING_KEYS = (Keys.ControlM, Keys.ControlJ, Keys.ControlI)
"""A carriage return, a line feed and a tab."""


def open_editor(*, keep_history: bool) -> PromptSession[str]:
    """Make the editor. Its `prompt` returns one entry, and raises at Ctrl-C and at Ctrl-D."""
    return PromptSession(
        "> ",
        multiline=True,
        prompt_continuation="  ",
        key_bindings=_key_bindings(),
        history=PrivateHistory(history_path()) if keep_history else InMemoryHistory(),
        input_processors=[TabsProcessor(char1=" ", char2=" ")],
        complete_while_typing=False,  # Each would start a task for every key of a paste.
        validate_while_typing=False,
        enable_suspend=True,
        output=None if sys.stdout.isatty() else create_output(sys.stderr),  # Answers may be going to a file.
    )


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()
    is_editing = has_focus(DEFAULT_BUFFER)  # And not searching the history.

    @keys.add("enter", filter=is_editing)
    def send(event: KeyPressEvent) -> None:
        if _is_within_paste(event):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=is_editing)
    def start_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("tab", filter=is_editing)
    def insert_tab(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    return keys


def _is_within_paste(event: KeyPressEvent) -> bool:
    """Return whether more text is already waiting behind this Enter, which is faster than anyone types.

    Most terminals mark a paste, and it arrives whole. The others send it as keys, and so do all during an answer.
    """
    event.key_processor.feed_multiple(event.app.input.read_keys())
    for press in event.key_processor.input_queue:
        if press.key != Keys.CPRResponse:  # The terminal's report of the cursor's place is no key.
            is_character = not isinstance(press.key, Keys)
            return is_character or press.key in _SPACING_KEYS
    return False
