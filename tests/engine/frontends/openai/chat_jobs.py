"""Translates chat requests with no engine, and shows what their prompts and grammars are."""

import json

from tests.support.tiny_chat_model import EOS, make_tokenizer
from tokenplane_engine.decoding.grammar import Grammars
from tokenplane_engine.frontends.openai.chat import ChatJob
from tokenplane_engine.frontends.openai.schema import ChatBody, read_body
from tokenplane_engine.llm import Internals
from tokenplane_engine.models.loading import open_tokenizer
from tokenplane_engine.text.chat import ChatTemplate
from tokenplane_engine.text.prompts import PromptEncoder

QUESTION = {"role": "user", "content": "?"}


def past_call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def job_for(tokenizer, template, body):
    return ChatJob(read_body(ChatBody, {"model": "m", "messages": [QUESTION], **body}), tokenizer, template)


class Allowed:
    """The replies that a request's grammar lets through."""

    def __init__(self, tokenizer, job):
        self._constraint = Grammars(tokenizer, tokenizer.size, {EOS}).constraint(job.params)
        self._tokenizer = tokenizer

    def __contains__(self, reply):
        ids = [*self._tokenizer.encode(reply, add_special_tokens=False), EOS]
        for at, token in enumerate(ids):
            if not int(self._constraint.allowed(ids[:at])[token // 32]) >> token % 32 & 1:
                return False
        return True


def allowed_by(llm, **body):
    inner = Internals.of(llm)
    return Allowed(inner.tokenizer, job_for(inner.tokenizer, inner.chat_template, body))


class Chat:
    """A template, with a tokenizer that has a token for each byte and a special one for each of `markers`."""

    def __init__(self, folder, source, markers=()):
        make_tokenizer(["<s>", "</s>", *markers], []).save(str(folder / "tokenizer.json"))
        settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": source}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        self.tokenizer = open_tokenizer(folder)
        self._template = ChatTemplate(folder, self.tokenizer)
        self._encoder = PromptEncoder(tokenizer=self.tokenizer, vocab_size=999, max_model_len=2**20, pool_tokens=2**20)

    def job(self, **body):
        return job_for(self.tokenizer, self._template, body)

    def text(self, **body):
        return self.job(**body).prompts[0].text

    def control_tokens(self, **body):
        ids = self._encoder.encode(self.job(**body).prompts[0])
        return [self.tokenizer.decode([id]) for id in ids if id in self.tokenizer.special_ids]

    def allowed(self, **body):
        return Allowed(self.tokenizer, self.job(**body))
