"""Rewrites a value in Gemma 4's notation as strict JSON: keys have no quotes, and strings are between two markers."""

from tokenplane_engine.frontends.openai.keyword_calls import GemmaCalls
from tokenplane_engine.frontends.openai.parsing.cursor import ParseError, Parsing, Write
from tokenplane_engine.frontends.openai.parsing.literals import LONGEST_NAME, QUOTES, LiteralReader

_MARKER = GemmaCalls.string_marker


class GemmaLiteralReader(LiteralReader):
    """Reads values in Gemma's notation, and still those in JSON."""

    string_starts = (_MARKER, *QUOTES)

    def read_string(self, write: Write) -> Parsing[None]:
        """Write the characters of a string. Between markers, nothing is escaped."""
        cursor = self._cursor
        if not (yield from cursor.skip(_MARKER)):
            yield from super().read_string(write)
            return
        while not (yield from cursor.skip(_MARKER)):
            if cursor.ran_out and cursor.is_cut:
                raise ParseError
            write((yield from cursor.take()))

    def _read_bare_key(self) -> Parsing[str]:
        key = yield from self._cursor.take_while(lambda character: character not in ":={}<\n", LONGEST_NAME)
        return key.rstrip()
