"""Compares all that a hook can be shown today with `version_N/shown.txt`, the frozen record of each version.

Whatever a record lacks must have an entry of a later version in core's catalogue. Nothing here writes a record:
`python -m tests.contract.shown` prints what is wrong. With `--unrecorded` it prints the lines that no record has,
which make the record of a new version.
"""

import enum
import inspect
import sys
import typing
from pathlib import Path

import attrs

import tokenplane as tp
from tests.contract.probes import accepted_variants
from tests.contract.samples import samples
from tests.contract.source import declarations
from tokenplane import catalogue, hookspecs, kernels, versions

RECORDS = {version: Path(__file__).with_name(f"version_{version}") / "shown.txt" for version in (1, 2)}
HOOKS = {name: spec for name, spec in vars(hookspecs).items() if hasattr(spec, "tokenplane_spec")}


def read_record(version):
    """Each file has the lines that its version added or changed."""
    texts = (path.read_text(encoding="utf-8") for since, path in RECORDS.items() if since <= version)
    return dict(line.split(": ", 1) for text in texts for line in text.splitlines())


def shown_classes():
    """The enums and attrs classes that the hooks' arguments reach, through fields and subclasses."""
    names = vars(tp) | vars(kernels)
    waiting = [hint for spec in HOOKS.values() for hint in _argument_hints(spec, names)]
    found = []
    while waiting:
        hint = waiting.pop()
        waiting += typing.get_args(hint)
        if _is_core_class(hint) and hint not in found and (attrs.has(hint) or issubclass(hint, enum.Enum)):
            found.append(hint)
            waiting += hint.__subclasses__()
            waiting += typing.get_type_hints(hint, localns=names).values() if attrs.has(hint) else ()
    return sorted((cls for cls in found if not _is_only_a_base(cls)), key=lambda cls: cls.__name__)


def _argument_hints(spec, names):
    return [hint for name, hint in typing.get_type_hints(spec, localns=names).items() if name != "return"]


def _is_core_class(hint):
    """attrs replaces each class that it decorates, and the first one may linger among the subclasses."""
    is_core = inspect.isclass(hint) and hint.__module__.startswith("tokenplane.")
    return is_core and getattr(sys.modules[hint.__module__], hint.__name__, None) is hint


def _is_only_a_base(cls):
    return issubclass(cls, kernels.Kernel) and cls.__subclasses__() and cls not in (*kernels.BASIC, *kernels.FUSED)


def hook_lines():
    for name, spec in HOOKS.items():
        arguments = ", ".join(f"{p.name} {p.annotation}" for p in inspect.signature(spec).parameters.values())
        yield f"hook {name}", f"({arguments})"


def class_lines(cls):
    """Yields (key, text, the field or member that it describes)."""
    yield cls.__name__, "class", None
    if issubclass(cls, enum.Enum):
        for member in cls:
            yield f"{cls.__name__}.{member.name}", repr(member.value), member
        return
    for field in attrs.fields(cls):
        default = "required" if field.default is attrs.NOTHING else f"default {field.default!r}"
        yield f"{cls.__name__}.{field.name} type", declarations(cls)[field.name].annotation, field
        yield f"{cls.__name__}.{field.name} default", default, field


def probe_lines():
    """For each field of each sample, the changes that its checks accept, and the value that each gives."""
    lines = {}
    for name, sample in samples().items():
        for path, change, variant in accepted_variants(sample):
            lines.setdefault(f"{name}.{path} accepts", {})[change] = variant
    return lines


def present_lines(classes, probes):
    """What a record would hold today."""
    lines = dict(hook_lines()) | {key: text for cls in classes for key, text, _ in class_lines(cls)}
    return lines | {key: "; ".join(variants) for key, variants in probes.items()}


def problems():
    """Each thing that a plugin of a recorded version could wrongly be shown, or could no longer be shown."""
    classes, probes = shown_classes(), probe_lines()
    return list(dict.fromkeys(problem for version in RECORDS for problem in _problems(version, classes, probes)))


def _problems(version, classes, probes):
    record = read_record(version)
    for key, text in hook_lines():
        if record.get(key, text) != text:
            yield f"{key} took {record[key]} and takes {text}: put what is new in a field of a value"
    for cls in classes:
        yield from filter(None, (_class_problem(version, cls, *line, record) for line in class_lines(cls)))
    for key, variants in probes.items():
        yield from _probe_problems(version, key, variants, record[key].split("; ") if key in record else [])
    present = present_lines(classes, probes)
    yield from (f"{key} is gone" for key in record if key not in present)


def _later_than(version):
    return range(version + 1, versions.CONTRACT_VERSION + 1)


def _entered_in(cls, field=None):
    """The versions that have an entry for a class, or for one of its fields."""
    listed = {version: entries[cls] for version, entries in catalogue.ADDED_IN.items() if cls in entries}
    return [version for version, fields in listed.items() if field is None or field.name in fields]


def _class_problem(version, cls, key, text, part, record):
    if record.get(key) == text:
        return None
    later = _later_than(version)
    if isinstance(part, enum.Enum):
        is_entered = key not in record and versions.need_of(part).version in later
        return None if is_entered else f"{key} is new or changed, and needs an entry of a later version"
    is_later = [entered in later for entered in _entered_in(cls, part)]
    if key not in record:
        if not is_later or not all(is_later):
            return f"{key} is new, and needs an entry of a later version"
        is_constant = part is None or not (part.default is attrs.NOTHING or isinstance(part.default, attrs.Factory))
        if cls.__name__ in record and not is_constant:
            return f"{key} must be a constant that means what the class meant without the field"
    elif key.endswith(" default") or not any(is_later):
        return f"{key} was `{record[key]}` and is `{text}`"
    return None


def _probe_problems(version, key, variants, recorded):
    for change, variant in variants.items():
        need = versions.need_of(variant)
        if change in recorded and need.version > version:
            yield f"{key} {change} in version {version}, but core now hides it for {need}"
        elif change not in recorded and need.version not in _later_than(version):
            meanwhile = f"shows it to version {need.version}" if need.version <= version else "shows it to no one"
            yield f"{key} {change}, which is new, and needs an entry of a later version: core {meanwhile}"


def _print_unrecorded():
    record = read_record(max(RECORDS))
    for key, text in present_lines(shown_classes(), probe_lines()).items():
        if record.get(key) != text:
            print(f"{key}: {text}")


if __name__ == "__main__":
    if sys.argv[1:] == ["--unrecorded"]:
        _print_unrecorded()
    else:
        sys.exit("\n".join(problems()) or None)
