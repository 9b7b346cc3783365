"""Renders a model's chat template, in Jinja's sandbox, with the names that templates count on."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from tokenplane import InvalidInputError, UnsupportedError, checks
from tokenplane_engine.loading.files import read_json, read_text
from tokenplane_engine.prompts import Prompt
from tokenplane_engine.text.tokenizer import Tokenizer


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._special_tokens = tokenizer.special_tokens
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        self._sources = sources = _sources(folder, tokenizer.settings)
        if "default" not in sources:
            raise InvalidInputError(f"the model in {folder} has no chat template: give it a plain prompt instead")
        self._reads_tools = "tools" in sources.get("tool_use", sources["default"])
        try:
            self._templates = {name: environment.from_string(source) for name, source in sources.items()}
        except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:  # It is compiled to Python.
            raise InvalidInputError(f"the chat template in {folder} is not valid Jinja: {error}") from error

    def source(self, *, with_tools: bool) -> str:
        return self._sources.get("tool_use" if with_tools else "default", self._sources["default"])

    def prompt(
        self, messages: Sequence[Any], tools: Sequence[Mapping[str, Any]] | None, variables: Mapping[str, Any]
    ) -> Prompt:
        return Prompt(text=self._render(messages, tools, variables), add_special_tokens=False)

    def _render(
        self, messages: Sequence[Any], tools: Sequence[Mapping[str, Any]] | None, variables: Mapping[str, Any]
    ) -> str:
        if tools and not self._reads_tools:
            raise UnsupportedError("this model's chat template has no place for tools")
        template = self._templates.get("tool_use" if tools else "default", self._templates["default"])
        given = {"messages": [_message(message) for message in messages], "tools": tools}
        try:
            return template.render({**self._special_tokens, "add_generation_prompt": True, **variables, **given})
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidInputError(f"the chat template refused these messages: {error}") from error


def _sources(folder: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    """Templates by name. Files of their own win over the ones inside JSON."""
    inline = settings.get("chat_template") or read_json(folder / "chat_template.json", optional=True).get(
        "chat_template"
    )
    if isinstance(inline, list):
        inline = {entry.get("name"): entry.get("template") for entry in inline if isinstance(entry, dict)}
    named = inline if isinstance(inline, dict) else {"default": inline}
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    sources = {name: read_text(path) if path.exists() else named.get(name) for name, path in files.items()}
    return {name: source for name, source in sources.items() if isinstance(source, str)}


def _message(message: Any) -> dict[str, Any]:
    checks.require(
        isinstance(message, Mapping) and isinstance(message.get("role"), str),
        f'a message is a dict with a "role" and a "content", not {message!r:.60}',
    )
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise UnsupportedError("only text is supported in a message's content")
        return {**message, "content": "\n".join(part["text"] for part in content)}
    checks.require(
        isinstance(content, str) or (content is None and message.get("tool_calls")),
        f"a message's content must be text, not {content!r:.60}",
    )
    return dict(message)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only passes them through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    allowed = {key: options[key] for key in ("indent", "separators", "sort_keys") if key in options}
    return json.dumps(value, ensure_ascii=options.get("ensure_ascii", False), **allowed)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
