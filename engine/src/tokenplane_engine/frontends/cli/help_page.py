"""Lays out `--help` as plain text: the common options first, then each named group.

An option joins a group with `typer.Option(rich_help_panel="Title")`. Typer's own tables cut long names off at 80
columns, and squeeze the descriptions beside them.
"""

import inspect
import textwrap
from collections.abc import Sequence
from typing import Any

from typer.core import TyperCommand, TyperGroup

Row = tuple[str, str]
"""A name, and its description."""

_MAX_NAME_WIDTH = 26
"""A longer name gets a line to itself."""
_MIN_TEXT_WIDTH = 20


class PlainCommand(TyperCommand):
    """A command whose help has this layout."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_sections(formatter, _parameter_sections(self.get_params(ctx), ctx))

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        for paragraph in inspect.cleandoc(self.help or "").split("\n\n"):
            formatter.write("\n")
            _write_lines(formatter, _wrap(paragraph, formatter.width))


class PlainGroup(TyperGroup):
    """The program's own help, which lists the commands with their whole first paragraph."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        commands = [(name, (command.help or "").split("\n\n")[0]) for name, command in self.commands.items()]
        _write_sections(formatter, {"Commands": commands} | _parameter_sections(self.get_params(ctx), ctx))


def _parameter_sections(parameters: Sequence[Any], context: Any) -> dict[str, list[Row]]:
    """Sort the parameters under their titles. The named groups come in the order of their first options."""
    sections: dict[str, list[Row]] = {"Arguments": [], "Options": []}
    for parameter in parameters:
        row = parameter.get_help_record(context)
        if row is None:  # It is hidden.
            continue
        if parameter.param_type_name == "argument":
            title = "Arguments"
        else:
            title = getattr(parameter, "rich_help_panel", None) or "Options"
        sections.setdefault(title, []).append(row)
    return {title: rows for title, rows in sections.items() if rows}


def _write_sections(formatter: Any, sections: dict[str, list[Row]]) -> None:
    """Write each section's rows, with the descriptions of the whole page in one column."""
    longest_name = max(len(name) for rows in sections.values() for name, _ in rows)
    name_width = min(longest_name, _MAX_NAME_WIDTH)
    indent = " " * (2 + name_width + 2)
    text_width = max(formatter.width - len(indent), _MIN_TEXT_WIDTH)
    for title, rows in sections.items():
        formatter.write(f"\n{title}:\n")
        for name, description in rows:
            lines = [indent + line for line in _wrap(description, text_width)]
            if lines and len(name) <= name_width:
                lines[0] = f"  {name:{name_width}}  {lines[0].lstrip()}"
            else:
                lines.insert(0, f"  {name}")
            _write_lines(formatter, lines)


def _wrap(text: str, width: int) -> list[str]:
    """Break a text only at spaces, so that an option or a model that it names stays whole."""
    return textwrap.wrap(" ".join(text.split()), width, break_long_words=False, break_on_hyphens=False)


def _write_lines(formatter: Any, lines: list[str]) -> None:
    formatter.write("".join(f"{line}\n" for line in lines))
