"""Starts the requests that generate text: chats and completions."""

import hashlib
import json

import attrs

from tokenplane_engine.frontends.openai.bounds import check_prompt_logprobs, within_bounds
from tokenplane_engine.frontends.openai.call import Call, Job
from tokenplane_engine.frontends.openai.chat import ChatJob
from tokenplane_engine.frontends.openai.completions import CompletionJob
from tokenplane_engine.frontends.openai.context import RequestContext
from tokenplane_engine.frontends.openai.schema import Body, ChatBody, CompletionBody
from tokenplane_engine.frontends.openai.tokenizing import prompt_tokens
from tokenplane_engine.llm import LLM, Internals, submit_together
from tokenplane_engine.params import output_count


def chat_job(body: ChatBody, context: RequestContext) -> ChatJob:
    """Render a chat request's prompt, and start nothing."""
    inner = Internals.of(context.llm)
    return ChatJob(body, inner.tokenizer, inner.chat_template)


def start_chat(body: ChatBody, context: RequestContext) -> Call:
    """Start a request to `/v1/chat/completions`."""
    return start_job(body, chat_job(body, context), context)


def start_completion(body: CompletionBody, context: RequestContext) -> Call:
    """Start a request to `/v1/completions`."""
    llm = context.llm
    return start_job(body, CompletionJob(body, Internals.of(llm).tokenizer, llm.max_model_len), context)


def start_job(body: Body, job: Job, context: RequestContext) -> Call:
    """Submit all of a job's prompts to the engine."""
    if body.prompt_logprobs is not None:
        _check_scored_prompts(body, job, context.llm)
    salt = _cache_salt(context.caller, body)
    handles = submit_together(
        context.llm,
        [attrs.evolve(prompt, cache_salt=salt) for prompt in job.prompts],
        within_bounds(job.params, len(job.prompts), context.llm.max_model_len),
        lora=context.lora,
        notify=context.notify,
        keep_pieces=body.stream,
        group=context.group,
        caller=context.caller,
    )
    return Call(body, job, handles)


def _check_scored_prompts(body: Body, job: Job, llm: LLM) -> None:
    copies = output_count(job.params) if isinstance(body, CompletionBody) else 1  # There, each choice has its own.
    longest = llm.max_model_len
    if body.truncate_prompt_tokens not in (None, -1):
        longest = min(longest, body.truncate_prompt_tokens)
    lengths = (min(len(prompt_tokens(llm, prompt)), longest) for prompt in job.prompts)
    check_prompt_logprobs(lengths, copies * ((body.prompt_logprobs or 0) + 1))


def _cache_salt(caller: str, body: Body) -> str:
    """Hash all that identifies a caller, to keep callers' cached prefixes apart.

    A prefix hit is quick, so its timing would tell one caller what another has asked.
    """
    names = [caller, body.cache_salt, body.user or ""]
    if isinstance(body, ChatBody):
        names += [body.safety_identifier, body.prompt_cache_key]
    return hashlib.sha256(json.dumps({place: name for place, name in enumerate(names) if name}).encode()).hexdigest()
