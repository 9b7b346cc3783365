"""Reads arguments as GLM writes them: `<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>` for each."""

from tokenplane_engine.frontends.openai.parsing.cursor import Cursor, ParseError, Parsing
from tokenplane_engine.frontends.openai.parsing.literals import LONGEST_NAME, escape
from tokenplane_engine.frontends.openai.parsing.pending_call import PendingCall
from tokenplane_engine.frontends.openai.parsing.xml_values import ValueWriter
from tokenplane_engine.frontends.openai.xml_calls import KeyValueCalls as Tags


def copy_key_values(cursor: Cursor, call: PendingCall, *, is_enforced: bool) -> Parsing[None]:
    """Read the arguments to the end of the call, and write them to `call` as a JSON object."""
    call.write("{")
    separator = ""
    while (yield from cursor.skip(Tags.key_opener)):
        key = yield from _read_key(cursor)
        if key not in call.parameters.properties:
            key = key.strip()
        yield from cursor.skip_gap()
        yield from cursor.expect(Tags.value_opener)
        call.write(f'{separator}"{escape(key)}": ')
        separator = ", "
        value = ValueWriter(call.parameters.describe(key), call.write, is_enforced=is_enforced)
        while not (yield from _skip_end_of_value(cursor)):
            value.add((yield from cursor.take()))
        value.close()
    if not (yield from _at_end_of_call(cursor)):
        raise ParseError
    call.write("}")


def _read_key(cursor: Cursor) -> Parsing[str]:
    start = cursor.position
    while not (yield from cursor.at(Tags.key_closer)):
        if cursor.position - start > LONGEST_NAME:
            raise ParseError
        yield from cursor.take()
    key = cursor.since(start)
    cursor.position += len(Tags.key_closer)
    return key


def _skip_end_of_value(cursor: Cursor) -> Parsing[bool]:
    """Skip a value's closer. Nothing is escaped in a value, so the closer ends it only if what follows fits."""
    start = cursor.position
    if (yield from cursor.skip(Tags.value_closer)):
        yield from cursor.skip_gap()
        if (yield from cursor.at(Tags.key_opener)) or (yield from _at_end_of_call(cursor)):
            return True
    if cursor.ran_out and cursor.is_cut:
        raise ParseError
    cursor.position = start
    return False


def _at_end_of_call(cursor: Cursor) -> Parsing[bool]:
    return bool((yield from cursor.at(Tags.closer, Tags.opener))) or (yield from cursor.at_end())
