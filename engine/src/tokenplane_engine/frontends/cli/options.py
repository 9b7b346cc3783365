"""The options that several commands share. They carry the names of the keywords that they set."""

import functools
import inspect
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenplane import InvalidInputError
from tokenplane_engine.files import read_json
from tokenplane_engine.params import SamplingParams
from tokenplane_engine.text.template_files import read_given_template

Model = Annotated[
    str,
    typer.Argument(
        help="A hub name, a model folder, a GGUF file, HUB_NAME:Q4_K_M or a built engine.", show_default=False
    ),
]
_REVISION = "A branch, tag or commit of a hub model."
Revision = Annotated[str | None, typer.Option(help=_REVISION, metavar="REVISION", show_default="main")]
Command = Callable[..., Any]


def option_group(
    parameter: str, collect: Callable[..., Any], only: Collection[str] | None = None
) -> Callable[[Command], Command]:
    """Give a command the options of `collect`, or `only` some, and pass it what `collect` returns as `parameter`."""
    offered = inspect.signature(collect).parameters
    shared = {name: option for name, option in offered.items() if only is None or name in only}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> Any:
            collected = collect(**{name: given.pop(name) for name in shared})
            return command(**given, **{parameter: collected})

        # Typer reads the options from the signature.
        own = [option for name, option in inspect.signature(command).parameters.items() if name != parameter]
        parameters = [option.replace(kind=option.KEYWORD_ONLY) for option in (*own, *shared.values())]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {option.name: option.annotation for option in parameters}
        return run

    return decorate


def parse_pairs(option: str, pairs: list[str] | None) -> dict[str, Any]:
    """Parse NAME=VALUE words into a dict. A value is read as JSON where it is JSON, and else as text."""
    parsed = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise InvalidInputError(f"{option} takes NAME=VALUE, not {pair!r}")
        try:
            parsed[name] = json.loads(value)
        except ValueError:
            parsed[name] = value
    return parsed


def _parse_object(option: str, text: str | None) -> Any:
    """Parse NAME=VALUE[,NAME=VALUE...], or a JSON object."""
    if text is None:
        return None
    if not text.lstrip().startswith("{"):
        return parse_pairs(option, text.split(","))
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{option} is not valid JSON: {error}") from None


def _parse_speculative(text: str) -> Any:
    """Parse METHOD[,NAME=VALUE...], or a JSON object."""
    if not text.lstrip().startswith("{"):
        method, *pairs = text.split(",")
        options = parse_pairs("--speculative", pairs)
        if "model" in options:  # A folder's name may look like a number.
            options["model"] = str(options["model"])
        return {"method": method, **options}
    try:
        return json.loads(text)
    except ValueError as error:
        raise InvalidInputError(f"--speculative is not valid JSON: {error}") from None


def parse_schema(text: str) -> Any:
    """Parse a JSON schema, or read the file that `text` names."""
    if not text.lstrip().startswith("{"):
        return read_json(Path(text))
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"--json-schema is not valid JSON: {error}") from None


def help_group(title: str | None) -> Callable[..., Any]:
    """Return a maker of the options that `--help` lists under `title`, or with None among the common ones."""

    def option(text: str, metavar: str | None = None, flag: str | None = None, **more: Any) -> Any:
        names = [flag] if flag else []  # A flag that is named has no --no- form.
        return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=title, **more)

    return option


_common = help_group(None)
_sampling = help_group("Sampling")
_output = help_group("Shaping the output")
_model = help_group("Model")
_hardware = help_group("Hardware")
_memory = help_group("KV cache and batching")
_debugging = help_group("Debugging (slow; from tokenplane-conformance)")


def _engine_settings(
    backend: Annotated[
        str, _common("A backend's NAME or NAME:INDEX. `tokenplane backends` lists them.", "NAME")
    ] = "auto",
    quantization: Annotated[str | None, _common("Round the weights as they load.", "int8|int4")] = None,
    max_model_len: Annotated[
        int | None, _common("The longest prompt plus output, in tokens.", "N", show_default="the model's")
    ] = None,
    revision: Annotated[str | None, _model(_REVISION, "REVISION", show_default="main")] = None,
    runner: Annotated[
        str, _model("Whether a decoder generates or embeds, if its files do not say rightly.", "auto|generate|pooling")
    ] = "auto",
    chat_template: Annotated[
        str | None, _model("A Jinja file to use as the chat template.", "FILE", show_default="the model's")
    ] = None,
    max_lora_rank: Annotated[int, _model("The largest rank of an adapter.", "N", show_default="that of --lora")] = 0,
    speculative: Annotated[
        str | None,
        _model(
            "Decode speculatively: ngram, draft, medusa, eagle3, redrafter or none, with its options; or all as JSON.",
            "METHOD[,NAME=VALUE...]",
        ),
    ] = None,
    limit_mm_per_prompt: Annotated[
        str | None, _model("The most pictures in a request. 0 saves the tower's memory.", "image=N", show_default="32")
    ] = None,
    mm_processor_kwargs: Annotated[
        str | None, _model("Override the model's settings for pictures, such as max_pixels.", "NAME=VALUE|JSON")
    ] = None,
    threads: Annotated[int | None, _hardware("Host threads.", "N", show_default="every core")] = None,
    tensor_parallel_size: Annotated[
        int | None, _hardware("Shard the model over this many of the backend's chips.", "N", show_default="1")
    ] = None,
    backend_option: Annotated[list[str] | None, _hardware("One of the backend's options.", "NAME=VALUE")] = None,
    fallback: Annotated[bool, _hardware("Run a kernel that the backend lacks on the reference backend.")] = True,
    trace: Annotated[
        str | None, _hardware("Steps to replay: none, decode_only or all.", "MODE", show_default="the backend's")
    ] = None,
    l2_policy: Annotated[str | None, _hardware("Keep in fast memory: none, kv or activations.", "WHAT")] = None,
    extension: Annotated[list[str] | None, _hardware("An installed extension to load.", "NAME")] = None,
    kv_cache_dtype: Annotated[str | None, _memory("float16, bfloat16, float32 or int8.", "DTYPE")] = None,
    block_size: Annotated[int | None, _memory("Tokens in a block of the KV cache.", "N")] = None,
    num_blocks: Annotated[int | None, _memory("Blocks in the KV cache.", "N", show_default="from free memory")] = None,
    kv_cache_memory_bytes: Annotated[int | None, _memory("The KV cache's size, in place of --num-blocks.", "N")] = None,
    max_num_seqs: Annotated[int | None, _memory("The most sequences that run at once.", "N")] = None,
    max_num_batched_tokens: Annotated[int | None, _memory("The most tokens in one step.", "N")] = None,
    enable_prefix_caching: Annotated[bool, _memory("Reuse the blocks of a prompt's known start.")] = True,
    check: Annotated[
        bool, _debugging("Check indices, blocks, copies and values at each kernel.", flag="--check")
    ] = False,
    profile: Annotated[str | None, _debugging("Time each kernel, and write a Chrome trace.", "FILE")] = None,
) -> dict[str, Any]:
    settings = dict(locals())
    if chat_template is not None:  # Read once, here: replicas on other machines get the text.
        settings["chat_template"] = read_given_template(chat_template)
    if speculative:
        settings["speculative"] = _parse_speculative(speculative)
    settings["limit_mm_per_prompt"] = _parse_object("--limit-mm-per-prompt", limit_mm_per_prompt)
    settings["mm_processor_kwargs"] = _parse_object("--mm-processor-kwargs", mm_processor_kwargs)
    settings["backend_options"] = parse_pairs("--backend-option", settings.pop("backend_option"))
    extensions = list(settings.pop("extension") or ())
    if settings.pop("profile") is not None:
        extensions.append(f"profile={profile}")
    if settings.pop("check"):  # Last, and so outermost: its reads are not timed as a kernel's.
        extensions.append("check")
    settings["extensions"] = extensions
    return settings


def _sampling_params(
    temperature: Annotated[
        float | None, _common("Higher is more random, and 0 is greedy.", "X", show_default="the model's")
    ] = None,
    max_tokens: Annotated[int | None, _common("The longest output.", "N", show_default="until it stops")] = None,
    top_k: Annotated[int | None, _sampling("Keep this many of the likeliest tokens.", "N")] = None,
    top_p: Annotated[float | None, _sampling("Keep the likeliest tokens up to this probability.", "X")] = None,
    min_p: Annotated[float | None, _sampling("Drop tokens below this share of the likeliest one's.", "X")] = None,
    repetition_penalty: Annotated[float | None, _sampling("Above 1, tokens seen before get rarer.", "X")] = None,
    presence_penalty: Annotated[float, _sampling("Taken from the logit of a token in the output.", "X")] = 0.0,
    frequency_penalty: Annotated[float, _sampling("The same, once for each time that it occurs.", "X")] = 0.0,
    seed: Annotated[int | None, _sampling("Makes sampling repeat.", "N")] = None,
    beam_width: Annotated[
        list[int] | None, _sampling("Search with this many beams. Repeat it to give one width a step.", "N")
    ] = None,
    length_penalty: Annotated[float, _sampling("A beam's score is divided by its length to this power.", "X")] = 1.0,
    json_schema: Annotated[str | None, _output("Answer in JSON of this schema.", "JSON|FILE")] = None,
    stop: Annotated[list[str] | None, _output("End the output at this text. May be repeated.", "TEXT")] = None,
    min_tokens: Annotated[int, _output("Do not stop before this many tokens.", "N")] = 0,
    ignore_eos: Annotated[bool, _output("Go on past the model's end token.", flag="--ignore-eos")] = False,
) -> SamplingParams:
    given = dict(locals())
    given["json_schema"] = None if json_schema is None else parse_schema(json_schema)
    given["beam_width"] = beam_width or 1
    return SamplingParams(**given)


def some_engine_options(names: Collection[str]) -> Callable[[Command], Command]:
    """Add some of `LLM`'s options to a command. It gets those that differ from the defaults, as the dict `settings`."""

    @functools.wraps(_engine_settings)
    def changed(**given: Any) -> dict[str, Any]:
        defaults = _engine_settings()
        return {name: value for name, value in _engine_settings(**given).items() if value != defaults[name]}

    return option_group("settings", changed, only=names)


engine_options = option_group("settings", _engine_settings)
"""Adds `LLM`'s options to a command, which gets them as the dict `settings`."""
sampling_options = option_group("params", _sampling_params)
"""Adds the sampling options to a command, which gets them as the `SamplingParams` named `params`."""
SAMPLING_NAMES = tuple(inspect.signature(_sampling_params).parameters)
"""The fields of `SamplingParams` that have an option."""
