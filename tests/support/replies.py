"""What the tests of replies share: each family's markers, and a service whose model says what a test gives it."""

import json

from tests.support.openai_shapes import check
from tests.support.stand_ins import Script
from tests.support.tiny_chat_model import EOS, make_tokenizer, save_model
from tokenplane_engine.frontends.service import Service, ServiceConfig

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def deepseek(words):
    """One of DeepSeek's markers for tools."""
    return f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")


SIGNS = {
    "hermes": "<tool_call> </think>",
    "xml": "<tool_call> <function= <parameter= </think>",
    "nemotron-2": "<TOOLCALL> </think>",
    "apriel": "<tool_calls>[",
    "mistral": "[TOOL_CALLS]",
    "mistral-3": "[TOOL_CALLS] [ARGS] [THINK]",
    "llama": '<|start_header_id|> "parameters"',
    "granite": "<|start_of_role|> <|tool_call|>",
    "phi": "<|/tool|>",
    "olmo": "<function_calls> </think>",
    "glm": "<tool_call> <arg_key> <arg_value> </think>",
    "glm-4": "[gMASK] # 可用工具",
    "gemma": "<|tool_call>call:",
    "deepseek": f"{deepseek('call begin')} ```json </think>",
    "deepseek-3.1": f"{deepseek('call begin')} </think>",
}
"""What each family's templates have in them."""
MARKERS = {
    "granite": ["<|tool_call|>"],
    "phi": ["<|tool_call|>", "<|/tool_call|>"],
    "olmo": ["<function_calls>", "</function_calls>"],
    "glm": ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|observation|>"],
    "glm-4": ["<|assistant|>", "<|observation|>"],
    "gemma": ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"],
    "deepseek": [deepseek(words) for words in ("calls begin", "calls end", "call begin", "call end", "sep")],
    "harmony": ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"],
}
"""The tokens of the families that the tiny model's usual tokenizer lacks."""
MARKERS["deepseek-3.1"] = MARKERS["deepseek"]
_USUAL = {CHAT: {"messages": [{"role": "user", "content": "?"}]}, TEXT: {"prompt": "?", "max_tokens": 500}}


def tokenizer_of(family):
    """A tokenizer of the tiny model that has the family's markers. They are special, and so hidden by default."""
    if family not in MARKERS:
        return make_tokenizer()
    return make_tokenizer(["<s>", "</s>", *MARKERS[family]], ["<think>", "</think>"])


def tool(name, parameters, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def xml(name, **values):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def written_calls(family, *calls):
    """Calls, each a name and its arguments, as the family's templates write them."""
    objects = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
    listed = f"[{', '.join(objects)}]"

    def each(write, separator=""):
        return separator.join(write(name, arguments) for name, arguments in calls)

    def unquoted(arguments):
        return {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}

    def keywords(arguments):
        return ", ".join(f"{key}={json.dumps(value)}" for key, value in arguments.items())

    def key_values(arguments):
        return "".join(f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>\n" for k, v in unquoted(arguments).items())

    def for_deepseek(write, separator):
        inside = each(lambda *call: deepseek("call begin") + write(*call) + deepseek("call end"), separator)
        return deepseek("calls begin") + inside + deepseek("calls end")

    sep = deepseek("sep")
    return {
        "hermes": "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects),
        "xml": each(lambda name, arguments: xml(name, **unquoted(arguments)), "\n"),
        "nemotron-2": f"<TOOLCALL>{listed}</TOOLCALL>",
        "apriel": f"<tool_calls>{listed}</tool_calls>",
        "mistral": f"[TOOL_CALLS]{listed}",
        "mistral-3": each(lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}"),
        "llama": objects[0].replace('"arguments"', '"parameters"', 1),
        "granite": f"<|tool_call|>{listed}",
        "phi": f"<|tool_call|>{listed}<|/tool_call|>",
        "olmo": "<function_calls>" + each(lambda name, given: f"{name}({keywords(given)})", "\n") + "</function_calls>",
        "glm": each(lambda name, arguments: f"<tool_call>{name}\n{key_values(arguments)}</tool_call>", "\n"),
        "glm-4": each(lambda name, arguments: f"{name}\n{json.dumps(arguments)}", "<|assistant|>"),
        "gemma": each(lambda name, arguments: f"<|tool_call>call:{name}{_for_gemma(arguments, str)}<tool_call|>"),
        "deepseek": for_deepseek(lambda name, given: f"function{sep}{name}\n```json\n{json.dumps(given)}\n```", "\n"),
        "deepseek-3.1": for_deepseek(lambda name, arguments: name + sep + json.dumps(arguments), ""),
    }[family]


def _for_gemma(value, spell_key=lambda key: f'<|"|>{key}<|"|>'):
    if isinstance(value, dict):
        return "{" + ",".join(f"{spell_key(key)}:{_for_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_for_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def template_with(signs):
    return "{% for m in messages %}{{ m | tojson }}{% endfor %}{% if tools %}T{% endif %}{# " + signs + " #}"


def open_service(folder, template, tokenizer=None, **settings):
    save_model(folder, template, tokenizer)
    return Service(ServiceConfig(model=str(folder), name="m", settings={"backend": "cpu", "threads": 1, **settings}))


def choices(service, **body):
    usual = {"model": "m", "seed": 1, "temperature": 2} | _USUAL[CHAT]
    return service.submit(CHAT, usual | body).result()["choices"]


class Speaker:
    """A service whose model gives each request the reply that comes with it, as text or as token ids."""

    def __init__(self, folder, template, tokenizer=None):
        self._tokenizer = tokenizer or make_tokenizer()
        self._script = Script([])
        self.service = open_service(folder, template, tokenizer, extensions=[self._script])

    def say(self, reply):
        ids = self._tokenizer.encode(reply, add_special_tokens=False).ids if isinstance(reply, str) else reply
        self._script.tokens = iter([*ids, *[EOS] * 100])

    def whole(self, reply, route=CHAT, **body):
        return check(self._submit(reply, route, body).result())

    def chunks(self, reply, route=CHAT, **body):
        call, chunks = self._submit(reply, route, body | {"stream": True}), []
        call.usage()  # Waits for the end.
        while not call.ended:
            chunks += [chunk | {"choices": list(chunk["choices"])} for chunk in call.chunks()]
        return chunks

    def _submit(self, reply, route, body):
        self.say(reply)
        return self.service.submit(route, {"model": "m", "temperature": 0} | _USUAL[route] | body)
