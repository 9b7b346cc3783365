"""`LLM`, the class through which a program loads a model, and generates, embeds or scores with it."""

from __future__ import annotations

import functools
import math
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal, overload

import attrs

from tokenplane import (
    Backend,
    InvalidInputError,
    LoraCacheConfig,
    PagedKVCacheConfig,
    TokenplaneError,
    TraceConfig,
    UnsupportedError,
    WarmupConfig,
    checks,
    open_device,
)
from tokenplane_engine.adapters.peft import AdapterReader
from tokenplane_engine.checkpoints.hub_cache import commit_of
from tokenplane_engine.checkpoints.source import find_engine, log_commit
from tokenplane_engine.models.description import ModelDescription
from tokenplane_engine.models.gguf_folder import as_folder
from tokenplane_engine.models.loading import fetch_model, read_model
from tokenplane_engine.models.tasks import Runner, Task, find_task
from tokenplane_engine.outputs import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    Stats,
)
from tokenplane_engine.params import SamplingParams
from tokenplane_engine.runtime.assembly import assemble
from tokenplane_engine.runtime.built_engine import BasicKernelsOnly, settings_within
from tokenplane_engine.runtime.engine import Engine
from tokenplane_engine.runtime.generating import GeneratingParts, connect, group_for, read_text_files
from tokenplane_engine.runtime.intake import Lora
from tokenplane_engine.runtime.memory_errors import explaining_memory_errors
from tokenplane_engine.runtime.packed_weights import open_packed
from tokenplane_engine.runtime.pooling.assembly import assemble_pooling
from tokenplane_engine.runtime.pooling.engine import PoolingEngine
from tokenplane_engine.runtime.pooling.request import PoolingHandle, PoolingRequest
from tokenplane_engine.runtime.request import Request, RequestHandle, Stream
from tokenplane_engine.runtime.settings import Settings
from tokenplane_engine.runtime.worker import Worker
from tokenplane_engine.scheduling.sequence import RequestGroup
from tokenplane_engine.text.chat import ChatTemplate, with_ending
from tokenplane_engine.text.prompts import Prompt, PromptEncoder, PromptLike, as_batch
from tokenplane_engine.text.template_files import read_given_template
from tokenplane_engine.text.tokenizer import Tokenizer

Prompts = PromptLike | Sequence[PromptLike]
Params = SamplingParams | Sequence[SamplingParams] | None
Loras = Lora | Sequence[Lora]
Messages = Sequence[Mapping[str, Any]]

_SETTINGS = attrs.fields_dict(Settings)
_REMEDIES: dict[Task, str] = {
    "generate": 'it generates text. To pool its hidden states, open it with runner="pooling"',
    "embed": "it is an embedding model",
    "score": "it is a cross-encoder, which scores pairs of texts",
}


class LLM:
    """A model on a device. Any thread may use it, and concurrent requests share steps.

    `model` is a hub name, a model folder, a GGUF file or a built engine. `owner/name:Q4_K_M` is one GGUF model of a
    hub repository. `revision` is a hub model's branch, tag or commit.
    `chat_template` replaces the model's own: it is the path of a Jinja file, or the template's text.
    `runner` is "generate" or "pooling", for a decoder whose files do not say rightly whether it embeds.
    `tensor_parallel_size` shards the model over so many of the backend's chips.
    `limit_mm_per_prompt={"image": N}` limits a request's pictures, and `mm_processor_kwargs` overrides their settings.
    A setting left at None is chosen for the backend and the memory.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        runner: Runner = "auto",
        backend: str | type[Backend] = "auto",
        backend_options: Mapping[str, Any] | None = None,
        threads: int | None = None,
        tensor_parallel_size: int | None = None,
        fallback: bool = True,
        extensions: Sequence[object] = (),
        quantization: str | None = None,
        kv_cache_dtype: str | None = None,
        block_size: int | None = None,
        num_blocks: int | None = None,
        kv_cache_memory_bytes: int | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        enable_prefix_caching: bool = True,
        kv_cache: PagedKVCacheConfig | None = None,
        warmup: WarmupConfig | None = None,
        trace: str | TraceConfig | None = None,
        l2_policy: str | None = None,
        max_lora_rank: int = 0,
        lora_cache: LoraCacheConfig | Sequence[LoraCacheConfig] | None = None,
        speculative: Mapping[str, Any] | None = None,
        max_lm_heads: int = 0,
        limit_mm_per_prompt: Mapping[str, int] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in _SETTINGS}
        given_template = None if chat_template is None else read_given_template(chat_template)
        built = find_engine(model)
        self._settings = settings = settings_within(built, given) if built else Settings(**given)
        if built and built.builder.trt_native_ops:
            extensions = [*extensions, BasicKernelsOnly()]
        with explaining_memory_errors(), ExitStack() as guard:
            self.device = guard.enter_context(
                open_device(
                    backend,
                    options=backend_options,
                    threads=threads,
                    tensor_parallel_size=tensor_parallel_size,
                    fallback=fallback,
                    extensions=extensions,
                )
            )
            path = fetch_model(model, revision, self.device.capabilities.tensor_parallel_size, runner)
            self.commit = commit_of(path)
            """The hub's commit that the files come from. None for a local model or a built engine."""
            log_commit(model, self.commit)
            folder = as_folder(path)
            self.task = find_task(folder, runner)
            """What the model does: "generate", "embed" or "score"."""
            engine: Engine | PoolingEngine
            if self.task == "generate":
                files = read_model(folder)
                packed = open_packed(built, self.device, files, settings) if built else None
                text = read_text_files(folder, given_template)
                files = attrs.evolve(files, folder=path)
                del folder  # Lets go of a GGUF file's metadata, which holds its vocabulary.
                engine = assemble(self.device, files, text.tokenizer, settings, packed)
                self._start_generating(connect(engine, files, text, settings, built=built is not None))
            else:
                checks.require(chat_template is None, "chat_template is of no use to a model that embeds or scores")
                engine, self._pooling_intake = assemble_pooling(self.device, path, settings)
                self.max_model_len = self._pooling_intake.max_model_len
                self.max_num_seqs = engine.max_inputs
                self._internals = Internals(self._pooling_intake.model.tokenizer)
            self._any_engine = engine
            self._worker: Worker[Any] = Worker(engine)
            self._close = weakref.finalize(self, self._worker.close)
            guard.pop_all()
        self.backend = self.device.name
        """The backend in use, which is how to learn what "auto" chose."""

    def _start_generating(self, parts: GeneratingParts) -> None:
        """Set the attributes that only a model that generates has."""
        self._engine = engine = parts.engine
        self._intake = parts.intake
        self._internals = Internals(parts.intake.encoder.tokenizer, parts)
        self.max_model_len = parts.intake.encoder.max_model_len
        self.max_num_seqs = engine.runner.limits.max_sequences
        self.kv_cache = engine.cache.config
        """The cache's configuration, resolved."""
        self.page_layout = engine.cache.layout
        self.lm_head_shape = engine.heads.shape
        self.lora_cache = engine.adapters.tiers
        """The host and the device tier of the adapter cache, resolved."""

    @overload
    def generate(
        self, prompts: Prompts, params: Params = None, *, lora: Loras = None, return_errors: Literal[False] = False
    ) -> list[RequestOutput]: ...

    @overload
    def generate(
        self, prompts: Prompts, params: Params = None, *, lora: Loras = None, return_errors: bool
    ) -> Sequence[RequestOutput | TokenplaneError]: ...

    def generate(
        self, prompts: Prompts, params: Params = None, *, lora: Loras = None, return_errors: bool = False
    ) -> Sequence[RequestOutput | TokenplaneError]:
        """Generate from each prompt, and return the results in the same order.

        `params` and `lora` are either one value for all the prompts, or a list with one for each.

        Every prompt is checked before any work, and the first bad one is raised. With `return_errors`
        an error takes its prompt's place instead, and the others run.
        """
        self._require_task("generate")
        self._worker.check_waiter()
        batch = as_batch(prompts)
        each_params = _one_per_prompt(params, len(batch), "params")
        each_lora = _one_per_prompt(lora, len(batch), "adapters")

        def return_or_raise(index: int, outcome: Any) -> Any:
            if isinstance(outcome, TokenplaneError) and not return_errors:
                raise type(outcome)(f"prompt {index}: {outcome}") from outcome
            return outcome

        entries: list[Request | TokenplaneError] = []
        accepted: list[SamplingParams | None] = []
        read_once = functools.cache(self._intake.adapters.read)  # An adapter may be saved again meanwhile.
        for index, prompt in enumerate(batch):
            try:
                adapter = each_lora[index]
                if isinstance(adapter, str | os.PathLike):
                    adapter = read_once(os.fspath(adapter))
                entries.append(self._intake.request(prompt, each_params[index], adapter, streamed=False))
                accepted.append(each_params[index])
            except TokenplaneError as error:
                entries.append(return_or_raise(index, error))
        requests = [entry for entry in entries if isinstance(entry, Request)]
        try:
            self._worker.submit(requests, group_for(accepted))
            results = []
            for index, entry in enumerate(entries):
                outcome = entry.wait() if isinstance(entry, Request) else entry
                results.append(return_or_raise(index, outcome))
            return results
        except BaseException:
            self._worker.cancel(requests)
            raise

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: Params = None,
        *,
        lora: Loras = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        is_batch = isinstance(messages, list | tuple) and bool(messages) and isinstance(messages[0], list | tuple)
        conversations: Any = messages if is_batch else [messages]
        prompts = [
            self.chat_prompt(
                conversation,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            for conversation in conversations
        ]
        return self.generate(prompts, params, lora=lora)

    def chat_prompt(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
    ) -> Prompt:
        """Render a conversation with the model's chat template, as a prompt for `stream` or `submit`.

        With `continue_final_message` the output goes on from the last message's text. Otherwise the prompt ends with
        the start of a reply, unless `add_generation_prompt` is False.
        """
        self._require_task("generate")
        checks.require(isinstance(messages, list | tuple) and messages, "messages must be a non-empty list")
        variables = with_ending(
            chat_template_kwargs or {},
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        return self._internals.chat_template.prompt(messages, tools, variables)

    def submit(
        self,
        prompt: PromptLike,
        params: SamplingParams | None = None,
        *,
        lora: Lora = None,
        notify: Callable[[], object] | None = None,
    ) -> RequestHandle:
        """Start a request and return at once. A bad prompt is raised here.

        `notify` is called after each piece and after the end. It runs on the engine's thread, so it must not wait.
        """
        (handle,) = submit_together(self, [prompt], params, lora=lora, notify=notify)
        return handle

    def stream(self, prompt: PromptLike, params: SamplingParams | None = None, *, lora: Lora = None) -> Stream:
        """Start a request, and return an iterator over the pieces of its output as they are generated."""
        return Stream(self.submit(prompt, params, lora=lora))

    def embed(
        self,
        texts: str | Sequence[int] | Sequence[str | Sequence[int]],
        *,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
        prompt_name: str | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """Embed each text or list of token ids, and return the results in the same order.

        `dimensions` keeps only the first numbers of each vector. `prompt_name` puts one of the model's own prompts,
        such as "query", before each text. An input that is too long is refused, unless `truncate_prompt_tokens` says
        how many tokens to keep, where -1 means `max_model_len`.
        """
        self._worker.check_waiter()
        handle = submit_embed(
            self, texts, dimensions=dimensions, truncate_prompt_tokens=truncate_prompt_tokens, prompt_name=prompt_name
        )
        return [
            EmbeddingRequestOutput(prompt_token_ids=ids, outputs=EmbeddingOutput(embedding=vector))
            for ids, vector in zip(handle.token_ids, handle.result().tolist(), strict=True)
        ]

    def score(
        self, query: str | Sequence[str], documents: str | Sequence[str], *, truncate_prompt_tokens: int | None = None
    ) -> list[ScoringRequestOutput]:
        """Score how well each document answers `query`, or a query of its own if there is a list of as many.

        `truncate_prompt_tokens` is as in `embed`, and cuts the longer text of a pair first.
        """
        self._worker.check_waiter()
        handle = submit_score(self, query, documents, truncate_prompt_tokens=truncate_prompt_tokens)
        return [
            ScoringRequestOutput(prompt_token_ids=ids, outputs=ScoringOutput(score=score))
            for ids, (score,) in zip(handle.token_ids, handle.result().tolist(), strict=True)
        ]

    def bind_lm_head(self, index: int, weight: Any) -> None:
        """Set the weight of the LM head that `SamplingParams(lm_head=index)` selects. Its shape is `lm_head_shape`."""
        self._require_task("generate")
        heads = self._engine.heads
        rows = heads.prepare(index, weight)
        self._worker.call(lambda: heads.bind(index, rows))

    def warmup(self, config: WarmupConfig | None = None) -> None:
        """Run and trace the shapes of steps ahead of use. A repeat does nothing, and a failure can be retried."""
        checks.require(isinstance(config, WarmupConfig | None), f"config must be a WarmupConfig, not {config!r}")
        self._worker.call(lambda: self._any_engine.warm_up(config or self._settings.default_warmup()))

    def stats(self) -> Stats:
        """Return the engine's counters."""
        return self._any_engine.stats()

    @property
    def failure(self) -> TokenplaneError | None:
        """The error that stopped the engine for good, such as a lost device. None while it runs."""
        return self._worker.failure

    def supervise(self, on_failure: Callable[[TokenplaneError], object], *, step_timeout: float | None = None) -> None:
        """Have `on_failure` called once, on another thread, if the engine stops. Its requests have failed by then.

        A step of more than `step_timeout` seconds counts as a lost device.
        """
        if not (step_timeout is None or (checks.is_number(step_timeout) and step_timeout > 0)):
            raise InvalidInputError(f"step_timeout must be a number above 0, not {step_timeout!r:.40}")
        self._worker.supervise(on_failure, step_timeout or math.inf)

    def close(self) -> None:
        """Fail the requests in flight and release the device. It also happens at exit."""
        self._close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_task(self, task: Task) -> None:
        if self.task != task:
            raise UnsupportedError(f"{task} is not supported by this model: {_REMEDIES[self.task]}")

    def _submit_pooling(self, request: PoolingRequest, group: RequestGroup | None) -> PoolingHandle:
        self._worker.submit([request], group or RequestGroup())
        return PoolingHandle(request, self._cancel)

    def _cancel(self, request: Request | PoolingRequest) -> None:
        # A handle holds this bound method, and so keeps the engine open.
        self._worker.cancel([request])


@attrs.frozen
class Internals:
    """The parts of an `LLM` that the server and the benchmarks use. They are not public API.

    A model that embeds or scores has only the tokenizer.
    """

    tokenizer: Tokenizer
    _generating: GeneratingParts | None = None

    @staticmethod
    def of(llm: LLM) -> Internals:
        return llm._internals

    @property
    def chat_template(self) -> ChatTemplate:
        return self._parts.chat_template

    @property
    def engine(self) -> Engine:
        return self._parts.engine

    @property
    def model(self) -> ModelDescription:
        return self._parts.intake.model

    @property
    def adapters(self) -> AdapterReader:
        return self._parts.intake.adapters

    @property
    def encoder(self) -> PromptEncoder:
        return self._parts.intake.encoder

    @property
    def _parts(self) -> GeneratingParts:
        if self._generating is None:
            raise UnsupportedError("this model embeds or scores, and does not generate text")
        return self._generating


def settings_with_defaults(**given: Any) -> Settings:
    """Return the settings that `LLM` makes of some of its keywords, for a tool that assembles an engine itself."""
    defaults = {name: value for name, value in (LLM.__init__.__kwdefaults__ or {}).items() if name in _SETTINGS}
    return Settings(**defaults | given)


def submit_together(
    llm: LLM,
    prompts: Sequence[PromptLike],
    params: SamplingParams | None,
    *,
    lora: Lora,
    notify: Callable[[], object] | None,
    keep_pieces: bool = True,
    group: RequestGroup | None = None,
    caller: str = "",
) -> list[RequestHandle]:
    """Start all the prompts, or none. They get one share of the engine, with whatever else is in `group`.

    Their priority counts only against the requests of the same `caller`.
    """
    llm._require_task("generate")
    requests = [llm._intake.request(prompt, params, lora, streamed=True, notify=notify) for prompt in prompts]
    for request in requests:
        request.pieces.is_read = keep_pieces
    llm._worker.submit(requests, group or group_for([params] * len(requests), caller))
    return [RequestHandle(request, llm._cancel) for request in requests]


def submit_embed(
    llm: LLM,
    inputs: object,
    *,
    dimensions: int | None = None,
    truncate_prompt_tokens: int | None = None,
    prompt_name: str | None = None,
    notify: Callable[[], object] | None = None,
    group: RequestGroup | None = None,
) -> PoolingHandle:
    """Start what `LLM.embed` does, and return at once. `notify` is called at the end."""
    llm._require_task("embed")
    request = llm._pooling_intake.embed(inputs, dimensions, truncate_prompt_tokens, prompt_name, notify)
    return llm._submit_pooling(request, group)


def submit_score(
    llm: LLM,
    query: object,
    documents: object,
    *,
    truncate_prompt_tokens: int | None = None,
    notify: Callable[[], object] | None = None,
    group: RequestGroup | None = None,
) -> PoolingHandle:
    """Start what `LLM.score` does, and return at once. `notify` is called at the end."""
    llm._require_task("score")
    return llm._submit_pooling(llm._pooling_intake.score(query, documents, truncate_prompt_tokens, notify), group)


def _one_per_prompt(given: Any, prompts: int, what: str) -> Sequence[Any]:
    """Repeat a single value for each prompt, or check that a list has one for each."""
    each = given if isinstance(given, list | tuple) else [given] * prompts
    checks.require(len(each) == prompts, f"there are {prompts} prompts but {len(each)} {what}")
    return each
