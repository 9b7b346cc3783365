"""`tokenplane backends`."""

import json
from typing import Annotated, Any

import attrs
import typer

from tokenplane import list_backends


def backends(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the installed backends: which are usable, and why the others are not."""
    found = list_backends()
    rows: list[dict[str, Any]] = [
        {key: getattr(info, key) for key in ("name", "distribution", "state", "reason", "devices")}
        | {
            "options": list(attrs.fields_dict(info.backend.Options)) if info.backend else [],
            "auto": info is found[0] and info.state == "usable",
        }
        for info in found
    ]
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    if not rows:
        print("No backend is installed: install tokenplane[cpu].")
    width = max((len(info.name) for info in found), default=0)
    for row in rows:
        state = row["state"] + (" (auto)" if row["auto"] else "")
        print(f"{row['name']:{width}}  {state:13}  {row['distribution']}")
        options = f"options: {', '.join(row['options'])}" if row["options"] else ""
        for detail in filter(None, (" ".join(row["reason"].split()), options)):
            print(f"{'':{width}}  {detail}")
