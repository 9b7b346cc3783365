"""`tokenplane backends`."""

import json
from typing import Annotated, Any

import attrs
import typer

from tokenplane import BackendInfo, list_backends


def backends(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the installed backends: which are usable, and why the others are not."""
    rows = []
    for place, info in enumerate(list_backends()):
        # The list is in order of preference, so "auto" takes the first.
        rows.append(_describe(info, is_auto=place == 0 and info.state == "usable"))
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        _print_table(rows)
    else:
        print("No backend is installed: install tokenplane[cpu].")


def _describe(info: BackendInfo, *, is_auto: bool) -> dict[str, Any]:
    return {
        "name": info.name,
        "distribution": info.distribution,
        "state": info.state,
        "reason": info.reason,
        "devices": info.devices,
        "options": list(attrs.fields_dict(info.backend.Options)) if info.backend else [],
        "auto": is_auto,
    }


def _print_table(rows: list[dict[str, Any]]) -> None:
    width = max(len(row["name"]) for row in rows)
    indent = " " * width
    for row in rows:
        state = f"{row['state']} (auto)" if row["auto"] else row["state"]
        print(f"{row['name']:{width}}  {state:13}  {row['distribution']}")
        if reason := " ".join(row["reason"].split()):
            print(f"{indent}  {reason}")
        if row["options"]:
            print(f"{indent}  options: {', '.join(row['options'])}")
