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
Revision = Annotated[
    str | None, typer.Option(help="A branch, tag or commit of a hub model.", metavar="REVISION", show_default="main")
]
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


def _parse_schema(text: str) -> Any:
    """Parse a JSON schema, or read the file that `text` names."""
    if not text.lstrip().startswith("{"):
        return read_json(Path(text))
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"--json-schema is not valid JSON: {error}") from None


def _engine(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Engine", **more)


def _debugging(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Debugging (slow; from tokenplane-conformance)", **more)


def _sampling(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Sampling", **more)


def _engine_settings(
    revision: Revision = None,
    chat_template: Annotated[
        str | None, _engine("A Jinja file to use as the chat template.", metavar="FILE", show_default="the model's")
    ] = None,
    backend: Annotated[str, _engine("A backend's NAME or NAME:INDEX. See `tokenplane backends`.")] = "auto",
    backend_option: Annotated[list[str] | None, _engine("One of the backend's options.", metavar="NAME=VALUE")] = None,
    threads: Annotated[int | None, _engine("Host threads.", show_default="every core")] = None,
    tensor_parallel_size: Annotated[
        int | None, _engine("Shard the model over this many of the backend's chips.", show_default="1")
    ] = None,
    fallback: Annotated[bool, _engine("Run a kernel that the backend lacks on the reference backend.")] = True,
    extension: Annotated[list[str] | None, _engine("An installed extension to load.", metavar="NAME")] = None,
    check: Annotated[bool, _debugging("Check indices, blocks, copies and values at each kernel.", "--check")] = False,
    profile: Annotated[str | None, _debugging("Time each kernel, and write a Chrome trace.", metavar="FILE")] = None,
    quantization: Annotated[str | None, _engine("Round the weights as they load.", metavar="int8|int4")] = None,
    kv_cache_dtype: Annotated[str | None, _engine("float16, bfloat16, float32 or int8.", metavar="DTYPE")] = None,
    block_size: Annotated[int | None, _engine("Tokens in a block of the KV cache.")] = None,
    num_blocks: Annotated[int | None, _engine("Blocks in the KV cache.", show_default="from free memory")] = None,
    kv_cache_memory_bytes: Annotated[int | None, _engine("The KV cache's size, in place of --num-blocks.")] = None,
    max_model_len: Annotated[int | None, _engine("The longest prompt plus output.", show_default="the model's")] = None,
    max_num_seqs: Annotated[int | None, _engine("The most sequences that run at once.")] = None,
    max_num_batched_tokens: Annotated[int | None, _engine("The most tokens in one step.")] = None,
    enable_prefix_caching: Annotated[bool, _engine("Reuse the blocks of a prompt's known start.")] = True,
    trace: Annotated[
        str | None, _engine("Steps to replay: none, decode_only or all.", metavar="MODE", show_default="the backend's")
    ] = None,
    l2_policy: Annotated[str | None, _engine("Keep in fast memory: none, kv or activations.", metavar="WHAT")] = None,
    max_lora_rank: Annotated[int, _engine("The largest rank of an adapter.", show_default="that of --lora")] = 0,
    speculative: Annotated[
        str | None,
        _engine(
            "ngram, draft, medusa, eagle3, redrafter or none, with its options; or all as JSON.",
            metavar="METHOD[,NAME=VALUE...]",
        ),
    ] = None,
) -> dict[str, Any]:
    settings = dict(locals())
    if chat_template is not None:  # Read once, here: replicas on other machines get the text.
        settings["chat_template"] = read_given_template(chat_template)
    if speculative:
        settings["speculative"] = _parse_speculative(speculative)
    settings["backend_options"] = parse_pairs("--backend-option", settings.pop("backend_option"))
    extensions = list(settings.pop("extension") or ())
    if settings.pop("profile") is not None:
        extensions.append(f"profile={profile}")
    if settings.pop("check"):  # Last, and so outermost: its reads are not timed as a kernel's.
        extensions.append("check")
    settings["extensions"] = extensions
    return settings


def _sampling_params(
    temperature: Annotated[float | None, _sampling("0 is greedy.", show_default="the model's")] = None,
    top_k: Annotated[int | None, _sampling("Keep this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, _sampling("Keep the likeliest tokens up to this probability.")] = None,
    min_p: Annotated[float | None, _sampling("Drop tokens below this share of the likeliest one's.")] = None,
    repetition_penalty: Annotated[float | None, _sampling("Above 1, tokens seen before get rarer.")] = None,
    presence_penalty: Annotated[float, _sampling("Taken from the logit of a token in the output.")] = 0.0,
    frequency_penalty: Annotated[float, _sampling("The same, once for each time that it occurs.")] = 0.0,
    max_tokens: Annotated[int | None, _sampling("The longest output.", show_default="until it stops")] = None,
    min_tokens: Annotated[int, _sampling("Do not stop before this many tokens.")] = 0,
    seed: Annotated[int | None, _sampling("Makes sampling repeat.")] = None,
    stop: Annotated[list[str] | None, _sampling("End the output at this text. May be repeated.")] = None,
    ignore_eos: Annotated[bool, _sampling("Go on past the model's end token.", "--ignore-eos")] = False,
    beam_width: Annotated[
        list[int] | None, _sampling("Search with this many beams. Repeat it to give one width a step.")
    ] = None,
    length_penalty: Annotated[float, _sampling("A beam's score is divided by its length to this power.")] = 1.0,
    json_schema: Annotated[str | None, _sampling("Answer in JSON of this schema.", metavar="JSON|FILE")] = None,
) -> SamplingParams:
    given = dict(locals())
    given["json_schema"] = None if json_schema is None else _parse_schema(json_schema)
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
