"""All that is exported, as `key: value` lines, and the rule for whether one such list keeps the promises of another.

The record holds the lines that the manual shows. `python -m tests.contract.surface` adds to it what the manual newly
shows. It never removes or changes a line.
"""

import ast
import enum
import importlib
import inspect
import sys
import tempfile
import textwrap
from pathlib import Path

import attrs
import importlib_metadata
import typer

from tests.contract.manual import current_names, shown_lines
from tests.support.paths import ROOT
from tests.support.tiny_chat_model import save_model
from tokenplane import Backend, discovery, hookspecs
from tokenplane_engine.frontends.cli import app
from tokenplane_engine.frontends.routes import ROUTES
from tokenplane_engine.frontends.server.app import create_app
from tokenplane_engine.frontends.server.config import ServerConfig
from tokenplane_engine.frontends.server.metrics import Metrics
from tokenplane_engine.frontends.service import Service, ServiceConfig
from tokenplane_engine.models import registry
from tokenplane_engine.speculation.config import METHODS

RECORD = Path(__file__).with_name("version_1") / "surface.txt"
MODULES = ["tokenplane", "tokenplane.checks", "tokenplane.kernels", "tokenplane_engine", "tokenplane_engine.models"]
MODULES += [f"tokenplane_{name}" for name in ("reference", "cpu", "cuda", "ttnn")]
GIVEN_OUT = {
    "EmbeddingOutput", "EmbeddingRequestOutput", "ScoringOutput", "ScoringRequestOutput",
    "BackendInfo", "Buffer", "CompletionOutput", "Device", "DriverError", "Piece", "RequestHandle", "RequestOutput",
    "Stats", "Stream", "Heads", "ModelConfig", "tokenplane_engine.models.Rope", "TransformerConfig", "Value", "Weight",
    "GgufKeys", "GgufTensors",
}  # fmt: skip
"""Only Tokenplane makes these, so their constructors are not public. A name that two classes share is given whole."""
OPAQUE = {"Event", "Trace"}
"""Nor are the fields of these."""
_PROTOCOLS = ("__enter__", "__iter__", "__next__", "__len__")


def breaks(record, present):
    """What in `present` would stop a program that was written against `record`."""
    found = [f"{key} is gone" for key in record if key not in present]
    for key, value in present.items():
        if key not in record:
            if value.endswith("required") and key.rpartition(" ")[0] in record:
                found.append(f"{key} is new and required")
        elif value != record[key] and not _is_relaxed(record[key], value):
            found.append(f"{key} was `{record[key]}` and is `{value}`")
    return found


def _is_relaxed(old, new):
    return old.endswith("required") and new.startswith(old.removesuffix("required"))


def read_record():
    return dict(line.split(": ", 1) for line in RECORD.read_text(encoding="utf-8").splitlines())


def surface():
    sys.path.append(str(ROOT / "plugins/ttnn/src"))  # It imports without its SDK.
    try:
        modules = [importlib.import_module(name) for name in MODULES]
    finally:
        sys.path.pop()
    lines = [line for m in modules for name in m.__all__ for line in describe(f"{m.__name__}.{name}", getattr(m, name))]
    return dict([*lines, *_backends(modules), *_hooks(), *_commands(), *_routes(), *_names()])


def describe(key, value):
    if inspect.isclass(value):
        yield from _class(key, value)
    elif inspect.isfunction(value) or inspect.ismethod(value):
        yield key, "callable"
        yield from _parameters(key, value)
    elif inspect.ismodule(value) and value.__name__ not in MODULES:
        yield from (line for name in value.__all__ for line in describe(f"{key}.{name}", getattr(value, name)))
    else:
        yield key, "value"
        for item in value if isinstance(value, tuple | dict) else ():
            yield f"{key} has {getattr(item, '__name__', item)}", "item"


def _class(key, cls):
    yield key, "class"
    for base in (base for base in cls.__mro__[1:-1] if not base.__name__.startswith("_")):
        yield f"{key} is {base.__name__}", "base"
    if issubclass(cls, enum.Enum):
        yield from ((f"{key}.{member.name}", repr(member.value)) for member in cls)
    elif not _is_backend(cls):
        if not {cls.__name__, key} & (GIVEN_OUT | OPAQUE) and not issubclass(cls, Exception):
            yield from _parameters(key, cls)
        for name in _members(cls):
            member = inspect.getattr_static(cls, name, None)
            if isinstance(member, classmethod | staticmethod) or inspect.isfunction(member):
                yield from describe(f"{key}.{name}", getattr(cls, name))
            elif cls.__name__ not in OPAQUE:
                yield f"{key}.{name}", "attribute"


def _is_backend(value):
    return inspect.isclass(value) and issubclass(value, Backend) and value is not Backend


def _backends(modules):
    """Users choose a backend by its name and give it options by keyword, so its class is not in these lines."""
    for module in modules:
        key = f"backend {module.__name__.removeprefix('tokenplane_')}"
        for cls in filter(_is_backend, (getattr(module, name) for name in module.__all__)):
            yield key, "name"
            for field in attrs.fields(cls.Options):
                fields = {field.name: attrs.field(default=field.default, kw_only=True)}
                yield from _parameters(key, attrs.make_class("Options", fields))


def _members(cls):
    names = set()
    for own in (base for base in cls.__mro__ if base.__module__.partition(".")[0] == cls.__module__.partition(".")[0]):
        names |= {*vars(own), *inspect.get_annotations(own)}
        if not attrs.has(own) and "__init__" in vars(own):
            nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(own))))
            stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
            names |= {node.attr for node in stores if ast.unparse(node.value) == "self"}
    return sorted(name for name in names if not name.startswith("_") or name in _PROTOCOLS)


def _parameters(key, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters):
        is_private = parameter.name.startswith("_") and parameter.kind is parameter.KEYWORD_ONLY
        if not is_private and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            kind = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {place}"
            yield (
                f"{key} {parameter.name}",
                f"{kind}, {_default(parameter.default is parameter.empty, parameter.default)}",
            )


def _default(required, value):
    return "required" if required else "optional" if value is attrs.NOTHING else f"default {value!r}"


def _hooks():
    yield "hook", "group"
    for name, spec in vars(hookspecs).items():
        if options := getattr(spec, "tokenplane_spec", None):
            yield f"hook {name}", "required" if name in hookspecs.REQUIRED else "optional"
            yield f"hook {name} answers", "first" if options["firstresult"] else "all"
            yield from (
                (f"hook {name} takes {argument}", "argument") for argument in inspect.signature(spec).parameters
            )
            yield f"hook {name} with", "group"
            for group in (group for group in hookspecs.TOGETHER if name in group):
                yield from ((f"hook {name} with {other}", "required") for other in group if other != name)


def _commands():
    for name, command in typer.main.get_command(app.build_app(None)).commands.items():
        yield f"command {name}", "command"
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        for place, argument in enumerate(arguments):
            yield f"command {name} #{place}", f"{argument.name}, {_default(argument.required, argument.default)}"
        for option in (p for p in command.params if p not in arguments):
            kind = "flag" if option.is_flag else "repeated" if option.multiple else "value"
            for word in (*option.opts, *option.secondary_opts):
                yield f"command {name} {word}", f"{kind}, {_default(option.required, option.default)}"


def _routes():
    with tempfile.TemporaryDirectory() as folder:
        config = ServiceConfig(model=str(save_model(Path(folder))), settings={"backend": "reference"})
        with Service(config) as service:
            routes = create_app(service, ServerConfig()).routes
            metrics = Metrics(service).render().decode()
    for route in routes:
        yield from ((f"route {method} {route.path}", "route") for method in sorted(route.methods - {"HEAD"}))
    for path, route in ROUTES.items():
        schema = route.body.model_json_schema()
        yield from _schema(f"route POST {path}", schema, schema.get("$defs", {}), alone=True)
    for words in (line.split() for line in metrics.splitlines() if line.startswith("# TYPE tokenplane_")):
        if not words[2].endswith("_created"):
            yield f"metric {words[2]}", words[3]


def _schema(key, schema, known, *, alone):
    """A field of one among several kinds of object is never recorded as required."""
    schema = known[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    choices = [choice for choice in schema.get("anyOf") or schema.get("oneOf") or () if choice != {"type": "null"}]
    for choice in choices:
        yield from _schema(key, choice, known, alone=alone and len(choices) == 1)
    for accepted in schema.get("enum") or [schema[word] for word in ("const", "type") if word in schema][:1]:
        yield f"{key} accepts {accepted}", "kind"
    if schema.get("items"):
        yield f"{key} []", "items"
        yield from _schema(f"{key} []", schema["items"], known, alone=alone)
    for name, field in schema.get("properties", {}).items():
        yield f"{key} {name}", "required" if alone and name in schema.get("required", ()) else "optional"
        yield from _schema(f"{key} {name}", field, known, alone=alone)


def _names():
    for group in (discovery.BACKENDS, discovery.EXTENSIONS, app.COMMANDS, registry.PLUGINS):
        yield f"entry points {group}", "group"
    for point in importlib_metadata.distribution("tokenplane-conformance").entry_points.select(
        group=discovery.EXTENSIONS
    ):
        yield f"extension {point.name}", "name"
    for extra in importlib_metadata.metadata("tokenplane").get_all("Provides-Extra"):
        yield f"extra {extra}", "name"
    for method, (_, options) in METHODS.items():
        yield from ((f"speculative {method} {option}", "option") for option in options)


if __name__ == "__main__":
    lines = shown_lines(surface(), current_names()) | read_record()
    RECORD.write_text("".join(f"{key}: {value}\n" for key, value in sorted(lines.items())), encoding="utf-8")
