"""Makes docs/reference.md from core's source: `python -m tests.contract.reference`."""

import ast
import enum
import inspect
import re
import sys

import attrs

import tokenplane as tp
from tests.contract.enforcers import ENFORCERS, enforcer_of
from tests.contract.engine_usage import buffers_by_path, observe_engine
from tests.contract.probes import accepted_variants
from tests.contract.samples import samples
from tests.contract.shown import HOOKS
from tests.contract.source import assignments, class_tree, core_bases, declarations, module_tree
from tests.contract.surface import OPAQUE
from tests.support.paths import ROOT
from tokenplane import Purpose, checks, hookspecs, kernels

PAGE = ROOT / "docs/reference.md"

INTRODUCTION = """# Reference

Every public name of `tokenplane`, `tokenplane.kernels` and `tokenplane.checks`. [hooks.md](hooks.md) explains how
they fit together. This page is generated from the source by `python -m tests.contract.reference`, so edit the
docstrings and not the page.

[Hooks](#hooks) · [Devices](#devices) · [Limits](#limits) · [What a backend must store](#what-a-backend-must-store) ·
[Values](#values) · [Kernels](#kernels) · [Errors](#errors) · [Functions and constants](#functions-and-constants) ·
[Checks](#checks)

Values other than `Buffer` are frozen, and take their fields as keywords. A field with no default is required."""

STORAGE = """## What a backend must store

No capability declines a buffer of int32 or float32 that is not a weight or a KV cache. So a backend must allocate,
write and read these **even on a 16-bit device**, and give back exactly what was written. It need not compute in
them: it may decline the kernels that use them, and the fallback then reads and writes those buffers.

The table lists what the engine allocates. A name in code is the capability that chooses the dtype. Another program
may ask for any of `DTYPES` with any purpose, apart from the [limits](#limits) on weights and KV caches."""

KERNEL_TABLES = """In each basic kernel's table, "Dtypes" and "Purposes" are all that the kernel's own checks
accept. "Float" is any of `FLOAT_DTYPES`, and buffers may differ in it. "Bounded" means that the buffer's `bounds`
prove each index to be in range. A backend may decline any of these in `supports`. "The engine passes" is what it
must accept for a model to run with no fallback, as seen in runs of dense, hybrid and quantised models and of
mixtures of experts, with adapters, embedded prompts and a draft tree.
A name in code there is the capability that chooses the dtype."""


def page():
    usage = observe_engine()
    classes = [value for name in tp.__all__ if inspect.isclass(value := getattr(tp, name)) and name != "Array"]
    errors = [cls for cls in classes if issubclass(cls, Exception)]
    devices = [tp.Backend, tp.Probe, tp.BackendInfo, tp.Device, tp.Event, tp.Trace]
    values = [cls for cls in classes if cls not in (*errors, *devices, tp.Capabilities)]
    sections = [
        INTRODUCTION,
        *hooks(),
        "## Devices",
        *(describe_class(cls) for cls in devices),
        *limits(),
        STORAGE,
        stored_dtypes(usage),
        "## Values",
        *(describe_class(cls) for cls in values),
        *catalogue(usage),
        "## Errors",
        table(["Error", "Is a", "Meaning"], [[code(cls.__name__), bases(cls), cls.__doc__] for cls in errors]),
        "## Functions and constants",
        functions_and_constants(tp),
        "## Checks",
        checks.__doc__,
        functions_and_constants(checks),
    ]
    return "\n\n".join(sections) + "\n"


# Markdown


def code(text):
    return f"`{text}`" if text else ""


def table(titles, rows):
    def line(cells):
        return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(titles), "|" + "---|" * len(titles), *map(line, rows)])


# Functions


def signature(node):
    """A function's name, parameters and result, as its source has them."""
    parameters = re.sub(r"^(self|cls)(: \w+)?(, )?", "", ast.unparse(node.args)).replace("=", " = ")
    return f"{node.name}({parameters}) -> {ast.unparse(node.returns)}"


def function_tree(function):
    return next(
        node for node in module_tree(function.__module__).body if getattr(node, "name", "") == function.__name__
    )


def hooks():
    rows = []
    for name, spec in HOOKS.items():
        partners = [other for group in hookspecs.TOGETHER if name in group for other in group if other != name]
        rows.append([code(signature(function_tree(spec))), ", ".join(map(code, partners)), spec.__doc__])
    return ["## Hooks", hookspecs.__doc__.strip(), table(["Hook", "Only together with", "Does"], rows)]


def functions_and_constants(module):
    rows = []
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isfunction(value) and value.__name__ == name:
            rows.append([code(signature(function_tree(value))), value.__doc__])
        elif inspect.ismodule(value):
            rows.append([code(name), f"The module of [{name}](#{name})."])
        elif name == "Array" or not inspect.isclass(value):
            rows.append([code(name + shown_value(value)), constant_docstring(name)])
    return table(["Name", "Meaning"], rows)


def shown_value(value):
    if isinstance(value, tuple | dict):
        return " = " + ", ".join(getattr(item, "__name__", item) for item in value)
    return f" = {value}" if isinstance(value, int) else ""


def constant_docstring(name):
    modules = [module for module in sorted(sys.modules) if module.partition(".")[0] == "tokenplane"]
    found = (assignments(module_tree(module).body).get(name) for module in modules)
    return next(declaration.docstring for declaration in found if declaration)


# Classes


def bases(cls):
    public = [base for base in cls.__mro__[1:] if base.__name__ in (*tp.__all__, *kernels.__all__, "ValueError")]
    return ", ".join(code(base.__name__) for base in public)


def describe_class(cls, fields=None):
    """`fields` is a table to show in place of the plain one."""
    parts = [f"### `{cls.__name__}`", inspect.cleandoc(cls.__doc__)]
    if bases(cls):
        parts.append(f"It is a {bases(cls).split(',')[0]}.")
    if issubclass(cls, enum.Enum):
        members = [[code(member.name), declarations(cls)[member.name].docstring] for member in cls]
        parts.append(table(["Member", "Meaning"], members))
    elif cls.__name__ not in OPAQUE:
        parts.append(fields or table(["Field", "Type", "Default", "Meaning"], field_rows(cls)))
    if methods := method_rows(cls):
        parts.append(table(["Method or property", "Does"], methods))
    return "\n\n".join(parts)


def field_rows(cls):
    rows = []
    for name, declared in declarations(cls).items():
        if not name.startswith("_"):
            annotation = declared.annotation
            if annotation.startswith("ClassVar["):
                annotation = annotation.removeprefix("ClassVar[").removesuffix("]")
            rows.append([code(name), code(annotation), default_of(cls, name, declared), declared.docstring])
    return rows


def default_of(cls, name, declared):
    if attrs.has(cls):
        default = attrs.fields_dict(cls)[name].default
        return (
            "" if default is attrs.NOTHING else code(str(default) if isinstance(default, enum.Enum) else repr(default))
        )
    is_public_constant = declared.annotation.startswith("ClassVar") and not declared.value.startswith("_")
    return code(declared.value) if is_public_constant else ""


def method_rows(cls):
    """Its own documented methods. One with no docstring overrides a base's, and is described there."""
    rows = []
    for node in class_tree(cls).body:
        if not isinstance(node, ast.FunctionDef):
            continue
        is_public = not node.name.startswith("_") or (cls is tp.Backend and node.name == "__init__")
        is_inherited = any(hasattr(base, node.name) for base in core_bases(cls)[:-1])
        if is_public and (ast.get_docstring(node) or not is_inherited):
            is_property = any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
            name = f"{node.name}: {ast.unparse(node.returns)}" if is_property else signature(node)
            rows.append([code(name), ast.get_docstring(node) or ""])
    return rows


def limits():
    rows = [[*row, enforcer_of(row[0].strip("`"))] for row in field_rows(tp.Capabilities)]
    return [
        "## Limits",
        "Each field of `Capabilities` is enforced in one of these ways.",
        table(["Who enforces it", "Meaning"], [[name, meaning] for name, (meaning, _) in ENFORCERS.items()]),
        describe_class(tp.Capabilities, table(["Field", "Type", "Default", "Meaning", "Who enforces it"], rows)),
    ]


# Kernels


def stored_dtypes(usage):
    rows = []
    for purpose in Purpose:
        origins = sorted(origin for used, origin in usage.allocated if used is purpose)
        rows.append([code(purpose.name), ", ".join(origins)])
    return table(["Purpose", "Dtypes that the engine allocates"], rows)


def catalogue(usage):
    classes = [value for name in kernels.__all__ if inspect.isclass(value := getattr(kernels, name))]
    shared = [cls for cls in classes if cls not in (*kernels.BASIC, *kernels.FUSED)]
    known = samples()
    known["PagedAttention"] = known["PagedAttention(sinks)"]  # It has every buffer.
    return [
        "## Kernels",
        kernels.__doc__.strip(),
        functions_and_constants(kernels),
        KERNEL_TABLES,
        *(describe_class(cls, kernel_table(known[cls.__name__], usage)) for cls in kernels.BASIC),
        *(describe_class(cls) for cls in (*kernels.FUSED, *shared)),
    ]


def kernel_table(sample, usage):
    cls, variants = type(sample), list(accepted_variants(sample))
    buffers = dict(buffers_by_path(sample))
    rows = []
    for name, *described in field_rows(cls):
        field = name.strip("`")
        if field == "label":
            continue  # Every kernel has it.
        if field == "live" and isinstance(sample, kernels.RowKernel):
            described[-1] = "[1]: the rows that are not padding."
        paths = [path for path in buffers if path.partition(".")[0] == field]
        if field not in paths:
            rows.append([name, *described, "", "", ""])
        for path in paths:
            about = described if path == field else ["", "", ""]
            passed = sorted(f"{origin} {purpose.name}" for purpose, origin in usage.by_field[cls, path])
            rows.append([code(path), *about, *accepted_buffers(sample, path, variants), ", ".join(passed) or "None"])
    return table(["Field", "Type", "Default", "Meaning", "Dtypes", "Purposes", "The engine passes"], rows)


def accepted_buffers(sample, path, variants):
    """The dtypes and the purposes that the buffer at `path` has in the sample or in any variant of it that passes."""
    every = [sample, *(variant for _, _, variant in variants)]
    specs = [buffer.spec for kernel in every for found, buffer in buffers_by_path(kernel) if found == path]
    dtypes = [dtype for dtype in tp.DTYPES if any(spec.dtype == dtype for spec in specs)]
    words = ["float"] if dtypes == list(tp.FLOAT_DTYPES) else dtypes
    if any(spec.dtype == "int8" for spec in specs):
        words.append("int8")
    if any(spec.quantization for spec in specs):
        words.append("quantised")
    text = " or ".join(words) + (", bounded" if all(spec.bounds for spec in specs) else "")
    return text, ", ".join(purpose.name for purpose in Purpose if any(spec.purpose is purpose for spec in specs))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
