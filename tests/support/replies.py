"""What the tests of replies share: each family's markers, and a service whose model says what a test gives it."""

from tests.support.openai_shapes import check
from tests.support.stand_ins import Script
from tests.support.tiny_chat_model import EOS, make_tokenizer, save_model
from tokenplane_engine.frontends.openai.service import Service, ServiceConfig

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SIGNS = {
    "hermes": "<tool_call> </think>",
    "xml": "<tool_call> <function= <parameter= </think>",
    "nemotron-2": "<TOOLCALL> </think>",
    "apriel": "<tool_calls>[",
    "mistral": "[TOOL_CALLS]",
    "mistral-3": "[TOOL_CALLS] [ARGS] [THINK]",
    "llama": '<|start_header_id|> "parameters"',
}
"""What each family's templates have in them."""
_USUAL = {CHAT: {"messages": [{"role": "user", "content": "?"}]}, TEXT: {"prompt": "?", "max_tokens": 500}}


def tool(name, parameters, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def xml(name, **values):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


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
