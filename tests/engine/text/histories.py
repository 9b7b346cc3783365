"""Conversations that clients send."""


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(arguments, id="call00001", name="weather"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(content, id="call00001"):
    return say("tool", content, tool_call_id=id, name="weather")


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def tool(name="weather", description="Tells the weather.", parameter="city", **schema):
    properties = {parameter: {"type": "string", "description": description, **schema}}
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


SYSTEM, QUESTION, AGAIN = say("system", "Be brief."), say("user", "Is it warm?"), say("user", "And now?")
TOOLS = [tool()]
PARIS = {"city": "Paris"}


def with_calls(*calls, content=""):
    return [QUESTION, say("assistant", content, tool_calls=list(calls)), *(result("20", one["id"]) for one in calls)]


HISTORIES = {
    "one question": ([QUESTION], None, {}),
    "spaces and quotes": ([SYSTEM, say("user", ' \n "größe" & <b> \\ {x} %s \n')], None, {}),
    "several turns": ([SYSTEM, QUESTION, say("assistant", "Yes."), AGAIN], None, {}),
    "no generation prompt": ([QUESTION, say("assistant", "Yes.")], None, {"add_generation_prompt": False}),
    "continued": ([QUESTION, say("assistant", "It is ")], None, {"continue_final_message": True}),
    "thinking off": ([QUESTION], None, {"enable_thinking": False}),
    "thinking on": ([QUESTION], TOOLS, {"enable_thinking": True, "reasoning_effort": "high"}),
    "reasoning": ([QUESTION, say("assistant", "Yes.", reasoning="Hm.")], None, {}),
    "documents": ([QUESTION], None, {"documents": [{"title": "Sun", "text": "It shines."}]}),
    "no tools": ([QUESTION], [], {}),
    "a call": ([SYSTEM, *with_calls(call(PARIS), content="Wait."), say("assistant", "Yes."), AGAIN], TOOLS, {}),
    "a call with no content": (with_calls(call(PARIS), content=None), TOOLS, {}),
    "two calls": (with_calls(call(PARIS), call({"city": "Rome"}, "call00002")), TOOLS, {}),
    "a long call id": (with_calls(call(PARIS, "call_0123456789abcdef")), TOOLS, {}),
    "arguments as JSON": (with_calls(call('{"city": "Paris"}')), TOOLS, {}),
    "arguments that are not JSON": (with_calls(call('{"city": "Par')), TOOLS, {}),
    "empty arguments": (with_calls(call("")), TOOLS, {}),
    "a result that is an object": ([*with_calls(call(PARIS))[:2], result({"degrees": 20})], TOOLS, {}),
    "calls that are None": ([QUESTION, say("assistant", "Yes.", tool_calls=None, refusal=None), AGAIN], None, {}),
    "calls that are empty": ([QUESTION, say("assistant", "Yes.", tool_calls=[]), AGAIN], None, {}),
    "an empty reply": ([QUESTION, say("assistant", None), AGAIN], None, {}),
    "a later system message": ([SYSTEM, QUESTION, say("assistant", "Yes."), say("system", "Rhyme."), AGAIN], None, {}),
}
"""Messages, tools and template variables, by name."""
