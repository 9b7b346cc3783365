"""Translates a request to `/v1/chat/completions` into a prompt and its sampling settings."""

from collections.abc import Iterable

import attrs

from tokenplane_engine.decoding.grammar import json_rule
from tokenplane_engine.decoding.output_text import FilteredParams, output_detokenizer
from tokenplane_engine.frontends.openai import harmony
from tokenplane_engine.frontends.openai.call import Choice, Json, ResponseNames
from tokenplane_engine.frontends.openai.chat_choice import ChatChoice
from tokenplane_engine.frontends.openai.conversation import read_messages
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.extra_fields import ExtendedChatChoice
from tokenplane_engine.frontends.openai.lark_grammar import LarkGrammar, leading_tag
from tokenplane_engine.frontends.openai.logprobs import LogprobAligner, prompt_logprobs
from tokenplane_engine.frontends.openai.parsing.content_stops import ContentStops
from tokenplane_engine.frontends.openai.parsing.harmony import HarmonyReader
from tokenplane_engine.frontends.openai.parsing.reply import Reader, ReplyReader
from tokenplane_engine.frontends.openai.reasoning import prompt_for_effort, reasoning_state
from tokenplane_engine.frontends.openai.reply_format import ReplyFormat
from tokenplane_engine.frontends.openai.schema import ChatBody, TextPart
from tokenplane_engine.frontends.openai.structured import output_structure
from tokenplane_engine.frontends.openai.template_gaps import fill_gaps
from tokenplane_engine.frontends.openai.tools import Tools, offered_tools
from tokenplane_engine.params import beam_widths
from tokenplane_engine.runtime.request import RequestHandle
from tokenplane_engine.text.chat import RESERVED_VARIABLES, ChatTemplate, with_ending
from tokenplane_engine.text.prompts import Prompt, starts_reply
from tokenplane_engine.text.stop_strings import StopStrings
from tokenplane_engine.text.tokenizer import Tokenizer


class ChatJob:
    """Renders a chat request's conversation, and works out how its reply is constrained and parsed."""

    names = ResponseNames("chatcmpl-", "chat.completion", "chat.completion.chunk")
    counts_output = True

    def __init__(self, body: ChatBody, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        self._body = body
        self._tokenizer = tokenizer
        self._reply_format = ReplyFormat.of(template.source(with_tools=bool(body.tools or body.functions)))
        schema, grammar = output_structure(body)
        tools = offered_tools(body, self._reply_format)
        if tools and (schema is not None or grammar is not None):  # Otherwise the grammar would allow no call.
            tools = attrs.evolve(tools, is_enforced=True)
        self._tools = tools
        source = template.source(with_tools=bool(tools))
        knows_developer = "developer" in source
        messages = read_messages(body.messages, knows_developer=knows_developer, short_ids=self._reply_format.short_ids)
        messages, definitions = fill_gaps(messages, tools.definitions if tools else None, template, self._reply_format)
        prompt = self._prompt(template, source, messages, definitions)
        self.prompts = [attrs.evolve(prompt, add_special_tokens=body.add_special_tokens)]

        state = reasoning_state(prompt, self._reply_format.thinking, messages[-1])
        self._thinking = None if state == "closed" else self._reply_format.thinking
        self._is_thinking = state == "open"

        has_markup = bool(tools or self._thinking or self._reply_format.is_harmony)
        if has_markup:
            grammar = self._grammar(_answer_rule(schema, grammar))
        params = body.sampling(
            FilteredParams,
            stop_filter=(lambda stops: ContentStops(self._new_reader(), stops)) if has_markup else StopStrings,
            max_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            prompt_logprobs=body.scored_count(),
            json_schema=None if grammar else schema,
            grammar=grammar,
            shown_token_ids=self._token_ids(self._markers()),  # The reader needs them, even if they are special.
        )
        if has_markup and params.stop and beam_widths(params):
            message = "stop cannot be set for a beam search in a chat that may have reasoning or tool calls"
            raise ApiError(400, message, "stop", "unsupported_value")
        ends = [] if body.ignore_eos else self._token_ids(self._end_markers())
        self.params = attrs.evolve(params, stop_token_ids=[*params.stop_token_ids, *ends]) if ends else params

    def choice(self, prompt: int, handle: RequestHandle) -> Choice:
        """Return a formatter for one of the replies."""
        context = [] if starts_reply(self.prompts[prompt]) else handle.prompt_token_ids
        aligner = LogprobAligner(self._tokenizer, output_detokenizer(self._tokenizer, self.params, context))
        choice = ChatChoice(
            self._body,
            self._tokenizer,
            self._new_reader(),
            aligner,
            self._tools,
            short_ids=self._reply_format.short_ids,
        )
        return ExtendedChatChoice(choice, self._body, self._echo())

    def prompt_fields(self, handles: list[RequestHandle]) -> Json:
        """Return the prompt's text, token ids and log-probabilities, where they were asked for."""
        body = self._body
        (handle,) = handles
        fields: Json = {}
        if body.return_prompt_text:
            fields["prompt_text"] = self.prompts[0].text
        if body.return_token_ids:
            fields["prompt_token_ids"] = handle.prompt_token_ids
        if body.prompt_logprobs is not None:
            scored = self.params.prompt_logprobs or 0
            fields["prompt_logprobs"] = prompt_logprobs(self._tokenizer, handle, body.prompt_logprobs, scored)
        return fields

    def _echo(self) -> str:
        """Return the text that `echo` puts before the reply: that of the last message, if it is the assistant's."""
        last = self._body.messages[-1]
        if not (self._body.echo and last.role == "assistant" and last.content):
            return ""
        if isinstance(last.content, str):
            return last.content
        return "\n".join(part.text or "" for part in last.content if isinstance(part, TextPart))

    def _new_reader(self) -> Reader:
        if self._reply_format.is_harmony:
            return HarmonyReader(reads_calls=self._tools is not None, is_thinking=self._is_thinking)
        answer_tags = self._reply_format.answer_tags
        return ReplyReader(self._thinking, self._tools, is_thinking=self._is_thinking, answer_tags=answer_tags)

    def _markers(self) -> list[str]:
        """Return the markers that the reply may have."""
        if self._reply_format.is_harmony:
            return list(harmony.MARKERS)
        return [*map(leading_tag, self._thinking or ()), *(self._tools.format.markers if self._tools else ())]

    def _end_markers(self) -> list[str]:
        """Return the tokens that end the reply in this format, which some models' configurations do not list."""
        if self._reply_format.is_harmony:
            return list(harmony.REPLY_ENDS)
        return [self._tools.format.end_marker] if self._tools else []

    def _token_ids(self, markers: Iterable[str]) -> list[int]:
        added_ids = self._tokenizer.added_ids
        return [added_ids[marker] for marker in markers if marker in added_ids]

    def _prompt(self, template: ChatTemplate, source: str, messages: list[Json], tools: list[Json] | None) -> Prompt:
        body = self._body
        for name in RESERVED_VARIABLES:
            if name in body.chat_template_kwargs:
                raise ApiError(400, f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
        variables: Json = {"verbosity": body.verbosity} if body.verbosity else {}
        variables |= body.chat_template_kwargs
        variables = with_ending(
            variables,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
        )
        if body.documents:
            if "documents" not in source:
                message = "this model's chat template has no place for documents: put them in a message"
                raise ApiError(400, message, "documents", "unsupported_value")
            variables["documents"] = body.documents

        def render(messages: list[Json], variables: Json) -> Prompt:
            return template.prompt(messages, tools, variables)

        if body.reasoning_effort is None:
            return render(messages, variables)
        if self._reply_format.is_harmony and body.reasoning_effort not in harmony.EFFORTS:
            message = f"this model has no reasoning_effort {body.reasoning_effort}: use low, medium or high"
            raise ApiError(400, message, "reasoning_effort", "unsupported_value")
        return prompt_for_effort(
            render,
            messages,
            variables,
            effort=body.reasoning_effort,
            markers=self._reply_format.thinking,
            source=source,
        )

    def _grammar(self, reply: str | None) -> str | None:
        """Return the grammar of the whole reply, if it needs one. `reply` is for what follows the reasoning."""
        lark = LarkGrammar(self._tokenizer)
        tools = self._tools if self._tools and self._tools.is_enforced else None
        if self._reply_format.is_harmony:
            return self._harmony_grammar(lark, tools, reply) if tools or reply else None
        calls = ""
        if tools:
            calls = tools.calls_grammar(lark)
            reply = tools.reply_grammar(lark, calls, reply)
        if reply is None:
            return None
        if not self._thinking:
            return lark.text(reply)

        opener, closer = self._thinking
        answer = lark.rule(reply)
        call_opener = tools.format.opener if tools else ""
        thought = rf"{lark.through(closer, call_opener)} /\n{{1,2}}/? {answer}"
        if call_opener:  # A call may end the reasoning too.
            thought += f" | {lark.through(call_opener, closer)} {calls}"
        if self._is_thinking:
            return lark.text(thought)
        reply_start = self._reply_format.calls.reply_start if self._reply_format.calls else ""
        return lark.text(f"{reply_start} {lark.marker(opener)} ({thought}) | {answer}")

    def _harmony_grammar(self, lark: LarkGrammar, tools: Tools | None, answer: str | None) -> str:
        """`tools` are those to enforce, and `answer` is the rule for the content, or None for any text."""
        final = answer or lark.before(harmony.CHANNEL)
        if not (starts_reply(self.prompts[0]) or self._is_thinking):  # The prompt ends inside the final message.
            if tools and tools.required:
                raise ApiError(400, "this model cannot make a call in a message that is continued", "tool_choice")
            return lark.text(final)
        calls = tools.calls_grammar(lark) if tools else None
        may_answer = not (tools and tools.required)
        return lark.text(
            harmony.reply_grammar(lark, calls, final if may_answer else None, is_thinking=self._is_thinking)
        )


def _answer_rule(schema: Json | None, grammar: str | None) -> str | None:
    """Return the expression that matches an answer of this schema or grammar, or None for any text."""
    if schema is not None:
        return json_rule(schema)
    return None if grammar is None else f"%lark {{\n{grammar}\n}}"
