"""`tokenplane chat` at a terminal: its keys, pastes and history."""

import stat

import pexpect
import pyte
import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from tests.support.command import COMMAND
from tests.support.tiny_models import edit_json
from tokenplane_engine.frontends.cli.app import build_app
from tokenplane_engine.frontends.cli.chat import command, editor

UP, CTRL_C, CTRL_D, CTRL_R, ALT_ENTER = "\x1b[A", "\x03", "\x04", "\x12", "\x1b\r"


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


@pytest.fixture(autouse=True)
def history(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("TOKENPLANE_HISTORY", raising=False)
    return tmp_path / "state/tokenplane/chat_history"


@pytest.fixture
def entry(monkeypatch):
    """Presses keys in a new editor, as a new run has, and returns the text that they enter."""
    monkeypatch.setattr(editor, "create_output", lambda _: DummyOutput())

    def press(keys, *, keep_history=True):
        with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
            opened = editor.open_editor(keep_history=keep_history)
            opened.app.after_render += lambda app: app.render_counter == 1 and keyboard.send_text(keys)
            return opened.prompt()

    return press


@pytest.mark.parametrize(
    "keys",
    [pasted("a\r\n\r\n\t/bye") + "\r", "a\r\r\t/bye\r", "a\n\n\t/bye\n", f"a{ALT_ENTER}{ALT_ENTER}\t/bye\r"],
    ids=["marked paste", "unmarked paste", "paste during an answer", "typed"],
)
def test_many_lines_are_one_message(entry, keys):
    assert entry(keys) == "a\n\n\t/bye"


def test_a_paste_stays_whole_where_a_read_ends_at_a_line_end(entry):
    text = ("x" * 1023 + "\n") * 2 + "end"  # prompt-toolkit reads 1,024 bytes at a time.
    assert entry(text + "\r") == text


def test_the_history_lasts_and_only_its_owner_can_read_it(entry, history):
    entry(pasted("één\ntwo") + "\r")
    assert (stat.S_IMODE(history.stat().st_mode), stat.S_IMODE(history.parent.stat().st_mode)) == (0o600, 0o700)
    history.chmod(0o644)
    entry("three\r")
    assert stat.S_IMODE(history.stat().st_mode) == 0o600
    assert entry(f"{UP}{UP}\r") == entry(f"{CTRL_R}two\r\r") == "één\ntwo"


def test_with_the_history_off_nothing_is_read_or_written(entry, history):
    entry("kept\r")
    stored = history.read_bytes()
    assert entry(f"{UP}secret\r", keep_history=False) == "secret"
    assert history.read_bytes() == stored


@pytest.mark.parametrize(
    ("words", "variable", "kept"), [([], "", True), (["--no-history"], "", False), ([], "0", False)]
)
def test_an_option_or_a_variable_turns_the_history_off(tiny, monkeypatch, words, variable, kept):
    asked = []
    monkeypatch.setenv("TOKENPLANE_HISTORY", variable)
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr(command, "_read_terminal", lambda session, keep_history: asked.append(keep_history))
    build_app("chat")(["chat", str(tiny), "--backend", "cpu", "--threads", "1", *words], standalone_mode=False)
    assert asked == [kept]


def test_a_history_that_cannot_be_kept_is_one_warning(entry, tmp_path, capsys):
    (tmp_path / "state").write_text("a file in the folder's place")
    assert entry("hi\r") == "hi"
    assert capsys.readouterr().err.count("the history is not kept") == 1


class Terminal:
    """Runs a command in a pseudo-terminal, and keeps the screen that a user would see."""

    def __init__(self, words):
        self.process = pexpect.spawn(words[0], words[1:], dimensions=(2000, 80), timeout=120)
        self._screen = pyte.Screen(80, 2000)
        self._screen.write_process_input = self.process.send  # It reports the cursor's place when asked.
        self._stream = pyte.ByteStream(self._screen)

    def press(self, keys, *, until):
        """Send keys, and return the screen's last lines once the program has written each text of `until`."""
        self.process.send(keys)
        for text in until:
            self.process.expect_exact(text)
            self._stream.feed(self.process.before + self.process.after)
        last = self._screen.cursor.y
        rows = (self._screen.buffer[y] for y in range(max(last - 8, 0), last + 1))
        return ["".join(row[x].data for x in range(80)).rstrip() for row in rows]


def test_a_chat_in_a_terminal(editable, history, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    edit_json(editable / "config.json", max_position_embeddings=100_000)
    terminal = Terminal([*COMMAND, "chat", str(editable), "--backend", "cpu", "--threads", "1", "--ignore-eos"])
    ready = "\x1b[?2004h"  # The editor asks for marked pastes as it starts to read.
    with terminal.process:
        terminal.press("", until=[ready])
        terminal.press(f"half typed{CTRL_C}", until=[ready])
        terminal.press("/set max_tokens 2\r", until=[ready])
        lines = terminal.press(pasted("one\rtwo") + "\r", until=[ready])
        assert lines[lines.index("> one") + 1] == "  two"
        length = len("user: one\ntwo\nbot:") + 1
        assert f" {length} prompt tokens" in "".join(lines)

        terminal.press("/set max_tokens default\r", until=[ready])
        terminal.press("go on for ever\r", until=["\x1b[?2004l"])
        terminal.process.expect(rb"[^\x1b]{200}")
        assert "[stopped]" in "".join(terminal.press(CTRL_C, until=[ready]))
        terminal.press("/set max_tokens 1\r", until=[ready])
        assert " 1 new tokens" in "".join(terminal.press("again\r", until=[ready]))

        terminal.process.send(CTRL_D)
        terminal.process.expect(pexpect.EOF)
        assert terminal.process.wait() == 0
    assert "again" in history.read_text()
    assert "half typed" not in history.read_text()
