"""Reads chat templates: those of a model's folder, and one that a user gives in their place."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenplane import InvalidInputError, checks
from tokenplane_engine.files import Folder, read_json, read_text


def read_folder_templates(folder: Folder, settings: Mapping[str, Any]) -> dict[str, str]:
    """Return a folder's templates by name. A template in a file of its own wins over one inside JSON."""
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    from_files = {name: read_text(path) for name, path in files.items() if path.exists()}
    if "default" in from_files:
        return from_files
    inline = settings.get("chat_template")
    if not inline:
        inline = read_json(folder / "chat_template.json", optional=True).get("chat_template")
    if isinstance(inline, list):
        inline = {str(entry.get("name")): entry.get("template") for entry in inline if isinstance(entry, dict)}
    named: dict[str, Any] = inline if isinstance(inline, dict) else {"default": inline}
    return {name: named[name] for name in files if isinstance(named.get(name), str)} | from_files


def read_given_template(given: str | os.PathLike[str]) -> str:
    """Return the checked source of `chat_template`, which is a file's path or the source itself."""
    from tokenplane_engine.text.sandbox import SandboxedTemplate  # Jinja is only imported for a chat.

    checks.require(
        isinstance(given, str | os.PathLike), f"chat_template must be a path or a template's text, not {given!r:.60}"
    )
    source = given if isinstance(given, str) and _has_jinja(given) else _read_template_file(os.fspath(given))
    SandboxedTemplate(source)  # A mistake is reported now, and not at the first chat.
    return source


def _read_template_file(path: str) -> str:
    if not os.path.exists(path):
        raise InvalidInputError(
            f"chat_template {path!r:.200} is neither a file nor a Jinja template: give the path of a .jinja file"
        )
    if path.endswith(".json"):
        raise InvalidInputError(f"chat_template {path} is JSON: save the template that it holds as a .jinja file")
    source = read_text(Path(path))
    checks.require(_has_jinja(source), f"chat_template {path} has no Jinja in it, so it would show no message")
    return source


def _has_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
