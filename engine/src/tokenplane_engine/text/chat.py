"""Turns a conversation into a prompt with a model's chat template."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError, checks
from tokenplane_engine.files import Folder
from tokenplane_engine.pictures.prompting import NoPictures, PictureInput
from tokenplane_engine.text import history
from tokenplane_engine.text.chat_pictures import expand_image_tokens, in_order_of, take_pictures
from tokenplane_engine.text.control_tokens import RenderedChat, find_markers
from tokenplane_engine.text.history import Message
from tokenplane_engine.text.prompts import Prompt
from tokenplane_engine.text.template_files import read_folder_templates
from tokenplane_engine.text.template_limits import Budget, TemplateLimitError
from tokenplane_engine.text.template_text import from_template, origin, plain
from tokenplane_engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenplane_engine.text.sandbox import SandboxedTemplate

Render = Callable[[list[Message]], str]

_ROLES = {
    role: from_template(role)
    for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation", "model")
}
"""A template may make a control token of these, as in `'<|' + role + '|>'`. Any other role is a request's text."""
RESERVED_VARIABLES = ("chat_template", "conversation", "messages", "tools")
_REFUSED_OPTIONS = ("max_length", "padding", "tokenizer_kwargs", "truncation")
"""Options of transformers' `apply_chat_template` that would change the ids."""
_END_TAG = "CONTINUE_FINAL_MESSAGE_TAG "
"""Marks the end of a message that is to be continued. Some published templates know transformers' spelling."""
_SAMPLE = "sample-of-content"


class ChatTemplate:
    """Renders conversations with a folder's templates, which are read at once and compiled for the first chat."""

    def __init__(self, folder: Folder, tokenizer: Tokenizer, replacement: str | None = None) -> None:
        """`replacement` is the source of a template to use in place of all the folder's."""
        self.pictures: PictureInput | NoPictures = NoPictures()
        """How the model takes pictures. That is known once its engine has been assembled."""
        self._tokenizer = tokenizer
        self._folder_sources = read_folder_templates(folder, tokenizer.settings)
        self._sources = self._folder_sources if replacement is None else {"default": replacement}
        self._trials: dict[str, str | None] = {}
        self._compiled: dict[str, tuple[SandboxedTemplate, frozenset[str]]] = {}
        self._needs_parts: dict[str, bool] = {}

    @property
    def takes_pictures(self) -> bool:
        return isinstance(self.pictures, PictureInput)

    def source(self, *, with_tools: bool) -> str:
        """Return the Jinja source of the template for a chat with tools, or without."""
        name = "tool_use" if with_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise InvalidInputError(
                "this model has no chat template: give it a plain prompt, or a template with --chat-template FILE "
                "or LLM(chat_template=...)"
            )
        return self._sources[name]

    def prompt(
        self, messages: Sequence[Any], tools: Sequence[Mapping[str, Any]] | None, variables: Mapping[str, Any]
    ) -> Prompt:
        """Render a conversation as transformers does. Only the template's own markers can become control tokens."""
        source = self.source(with_tools=tools is not None)
        template, markers = self._compile(source)
        try:
            messages, picture_parts = take_pictures(messages)
            conversation = [history.read_message(message) for message in history.as_data(messages)]
            all_variables = self._template_variables(history.as_data(tools), history.as_data(variables))
        except RecursionError:
            raise InvalidInputError("the messages, tools or chat_template_kwargs are nested too deeply") from None
        pictures = self.pictures.read(picture_parts)
        if tools and "tools" not in source:
            raise UnsupportedError("this model's chat template has no place for tools")
        continued = all_variables.pop("continue_final_message", False)
        needs_parts = self._reads_only_parts(source)
        budget = Budget()

        def render(variant: list[Message]) -> str:
            if needs_parts:
                variant = list(map(history.with_parts, variant))
            with_roles = [{**message, "role": _ROLES.get(message["role"], message["role"])} for message in variant]
            return template.render({**all_variables, "messages": with_roles}, budget)

        conversation = _join_unread_parts(conversation, render)
        if continued:
            field = continued if isinstance(continued, str) else "content"
            tagged = _with_end_tag(conversation, field)
            text, rendered = _render_any_variant(tagged, render)
            text = _cut_at_end_tag(text)
        else:
            text, rendered = _render_any_variant(conversation, render)
        if pictures and isinstance(self.pictures, PictureInput):
            pictures = in_order_of(rendered, pictures)
            text = expand_image_tokens(text, self.pictures.image_token, pictures)
            markers |= {self.pictures.image_token}
        chat = RenderedChat(text=plain(text), origin=origin(text), markers=markers)
        return Prompt(
            text=chat.text, add_special_tokens=False, _chat=chat, _starts_reply=not continued, _pictures=tuple(pictures)
        )

    def trial(self, messages: Sequence[Any], tools: Sequence[Mapping[str, Any]] | None) -> str | None:
        """Return the text of a fixed sample conversation, or None if it is refused. Each result is kept."""
        key = json.dumps([messages, tools])
        if key not in self._trials:
            try:
                self._trials[key] = self.prompt(messages, tools, {}).text
            except TokenplaneError:
                self._trials[key] = None
        return self._trials[key]

    def _compile(self, source: str) -> tuple[SandboxedTemplate, frozenset[str]]:
        """Return the compiled template, and the control tokens that it adds to the special ones."""
        from tokenplane_engine.text.sandbox import SandboxedTemplate  # Jinja is only imported for a chat.

        if source not in self._compiled:
            template = SandboxedTemplate(source)
            # A token that any of the model's templates uses is structure in this one, too.
            strings = {*template.literals, source, *self._folder_sources.values(), *_ROLES}
            markers = find_markers(self._tokenizer.added_ids, strings)
            declared = self._tokenizer.settings.get("chat_control_tokens") or []
            checks.require(isinstance(declared, list), "the model's chat_control_tokens must be a list of strings")
            self._compiled[source] = template, markers.union(map(str, declared))
        return self._compiled[source]

    def _reads_only_parts(self, source: str) -> bool:
        """Whether a template shows a message's text only if it is in a list of parts. It may drop a string silently."""
        template, _ = self._compile(source)

        def shows(content: object) -> bool:
            variables = {**self._template_variables(None, {}), "messages": [{"role": "user", "content": content}]}
            try:
                return _SAMPLE in template.render(variables, Budget())
            except (TemplateLimitError, MemoryError):
                raise
            except Exception:  # A template is a program, and may raise anything.
                return False

        if source not in self._needs_parts:
            self._needs_parts[source] = not shows(_SAMPLE) and shows([{"type": "text", "text": _SAMPLE}])
        return self._needs_parts[source]

    def _template_variables(self, tools: Any, variables: Any) -> dict[str, Any]:
        """Check the request's variables, and return everything that the template can read except the messages."""
        checks.require(isinstance(variables, dict), f"chat_template_kwargs must be a dict, not {variables!r:.60}")
        for name, value in (("tools", tools), ("documents", variables.get("documents"))):
            is_dicts = isinstance(value, list | tuple) and all(isinstance(item, dict) for item in value)
            checks.require(value is None or is_dicts, f"{name} must be a list of dicts, not {value!r:.60}")
        for name in RESERVED_VARIABLES:
            checks.require(name not in variables, f"chat_template_kwargs cannot set {name}")
        for name in _REFUSED_OPTIONS:
            if variables.get(name):
                raise UnsupportedError(f"{name} is not supported in chat_template_kwargs: leave it out")
        if variables.get("sanitize_control_tokens") is False:
            raise UnsupportedError("sanitize_control_tokens cannot be turned off: use a raw prompt instead")

        is_continued = bool(variables.get("continue_final_message"))
        checks.require(
            not (is_continued and variables.get("add_generation_prompt")),
            "continue_final_message and add_generation_prompt cannot both be true: leave one out",
        )
        special_tokens = {name: from_template(text) for name, text in self._tokenizer.special_tokens.items()}
        defaults = {"add_generation_prompt": not is_continued, "documents": None}
        return {**special_tokens, **defaults, **variables, "tools": None if tools is None else list(tools)}


def with_ending(
    variables: Mapping[str, Any], *, add_generation_prompt: bool | None, continue_final_message: bool
) -> dict[str, Any]:
    """Return a template's variables with the two that say how the prompt ends, where those are set."""
    checks.require(isinstance(variables, Mapping), f"chat_template_kwargs must be a dict, not {variables!r:.60}")
    checks.require(isinstance(add_generation_prompt, bool | None), "add_generation_prompt must be True, False or None")
    checks.require(isinstance(continue_final_message, bool), "continue_final_message must be True or False")
    ending = {}
    if add_generation_prompt is not None:
        ending["add_generation_prompt"] = add_generation_prompt
    if continue_final_message:
        ending["continue_final_message"] = True
    return {**variables, **ending}


def _render_any_variant(conversation: list[Message], render: Render) -> tuple[str, list[Message]]:
    """Render the conversation with the fewest repairs that the template needs. Return it so repaired, too."""
    # Many templates pass over a role that they do not know, and the model would never see these.
    instructions = [_first_line(message) for message in conversation if message["role"] == "developer"]
    refusals: list[Exception] = []
    first_incomplete = None
    for variant in history.variants(conversation):
        try:
            text = render(variant)
        except (TemplateLimitError, MemoryError):
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            refusals.append(error)
            continue
        if all(line in text for line in instructions):
            return text, variant
        if first_incomplete is None:
            first_incomplete = text, variant
    if first_incomplete is not None:
        return first_incomplete
    raise InvalidInputError(f"the chat template refused these messages: {refusals[0]!s:.500}") from refusals[0]


def _first_line(message: Message) -> str:
    return history.text_of(message).strip().partition("\n")[0].strip()


def _join_unread_parts(conversation: list[Message], render: Render) -> list[Message]:
    """Turn lists of text parts into strings, except where the template reads them.

    Some templates would drop a list, or print it with its brackets. A trial rendering, with a label in place of each
    text, shows which parts this template reads.
    """
    trial = list(conversation)
    labels = {}
    for index, message in enumerate(conversation):
        if history.has_parts(message):
            labels[index] = [f"read-{index}-{place}." for place in range(len(message["content"]))]
            parts = [{"type": "text", "text": label, "unread": f"printed-{index}."} for label in labels[index]]
            trial[index] = {**message, "content": parts}
    if not labels:
        return conversation

    shown = set()
    for variant in history.variants(trial):
        try:
            shown = set(re.findall(r"(?:read-\d+|printed)-\d+\.", render(variant)))
        except (TemplateLimitError, MemoryError):
            raise
        except Exception:  # The template cannot take parts, or needs another repair.
            continue
        break

    joined = list(conversation)
    for index, its_labels in labels.items():
        is_read = its_labels and shown.issuperset(its_labels) and f"printed-{index}." not in shown
        if not is_read:
            joined[index] = {**conversation[index], "content": history.text_of(conversation[index])}
    return joined


def _with_end_tag(conversation: list[Message], field: str) -> list[Message]:
    """Return the conversation with `_END_TAG` after the text in this field of its last message."""
    *earlier, last = conversation
    value = last.get(field)
    is_list = history.has_parts(last) or history.has_pictures(last)
    if field == "content" and is_list and value and "text" in value[-1]:
        *earlier_parts, last_part = value
        tagged_part = {**last_part, "text": last_part["text"] + _END_TAG}
        return [*earlier, {**last, field: [*earlier_parts, tagged_part]}]
    if not isinstance(value, str):
        raise InvalidInputError(f"continue_final_message is set, but the last message has no text in {field!r:.40}")
    fields = history.REASONING_FIELDS if field in history.REASONING_FIELDS else [field]
    tagged = {name: value + _END_TAG for name in fields if last.get(name) == value}
    return [*earlier, {**last, **tagged}]


def _cut_at_end_tag(text: str) -> str:
    end = text.rfind(_END_TAG.strip())
    checks.require(end >= 0, "continue_final_message is set, but the chat template leaves out the last message's text")
    was_trimmed = not text.startswith(_END_TAG, end)
    return text[:end].rstrip() if was_trimmed else text[:end]
