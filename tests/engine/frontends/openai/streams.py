"""Asks for a scripted reply both streamed and whole, and checks that the two agree."""

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from tests.support.openai_shapes import check


def summary(choice):
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    functions += [message["function_call"]] if message.get("function_call") else []
    return {
        "reasoning": message.get("reasoning_content"),
        "content": message["content"],
        "calls": [(function["name"], function["arguments"]) for function in functions],
        "finish_reason": choice["finish_reason"],
        "tokens": [bytes(entry["bytes"]) for entry in (choice["logprobs"] or {}).get("content") or ()],
    }


def chat(speaker, reply, **body):
    """Return the reply's summary, after checking that the official client joins its stream to the same."""
    state = ChatCompletionStreamState()
    for chunk in speaker.chunks(reply, **body):
        state.handle_chunk(ChatCompletionChunk.model_validate(check(chunk)))
    whole = summary(speaker.whole(reply, **body)["choices"][0])
    assert summary(state.current_completion_snapshot.choices[0].model_dump()) == whole
    return whole
