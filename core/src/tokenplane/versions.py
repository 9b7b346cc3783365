"""The contract's version, and the one rule for what a plugin is shown.

A value needs the newest version that any part of it needs: its class, each of its fields, and what those hold, at any
depth. A plugin is shown a value only if it was written for that version or a later one.
"""

import enum
import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import attrs

from tokenplane import catalogue
from tokenplane.buffers import Buffer
from tokenplane.errors import PluginError
from tokenplane.paging import PageTableLayout

CONTRACT_VERSION = 2
"""The version of the contract that this release has. It runs plugins of this version and of every earlier one."""

UNLISTED = sys.maxsize
"""The version of whatever the catalogue lacks. No plugin is written for it."""

_PLAIN_TYPES = frozenset({bool, int, float, str, type(None)})


class Need(NamedTuple):
    """The oldest contract version that knows a value, and the part of the value that decides it."""

    version: int = 1
    part: str = ""

    def __str__(self) -> str:
        if self.version == UNLISTED:
            return f"{self.part}, which no version of the contract has"
        return f"{self.part}, which came with contract version {self.version}"


class _Field(NamedTuple):
    name: str
    entries: list[tuple[int, catalogue.Allowed]]
    """What it may hold, by version, oldest first."""
    unset: object
    """The value at which a plugin need not know the field. `attrs.NOTHING` for a field as old as its class."""


_VERSION_1 = Need()
_RECURRING = (Buffer, PageTableLayout, enum.Enum)
"""The parts that many kernels, or the page tables of every step, share. Their needs are remembered."""
_remembered: WeakKeyDictionary[Any, Need] = WeakKeyDictionary()


def check_version(version: object) -> None:
    """Refuse a plugin's `contract_version` unless this release can run it."""
    if type(version) is not int:
        raise PluginError(f"it states no contract version: set contract_version = {CONTRACT_VERSION}")
    if not 1 <= version <= CONTRACT_VERSION:
        raise PluginError(
            f"it is written for contract version {version}, and this tokenplane has version "
            f"{CONTRACT_VERSION}: upgrade the older of the two"
        )


def version_of(plugin: object) -> int:
    """The version that a backend or an extension was written for. An extension that states none is of version 1."""
    return getattr(plugin, "contract_version", 1)


def need_of(value: Any) -> Need:
    """The version that a plugin must have to be shown `value`."""
    if isinstance(value, _RECURRING):
        if (need := _remembered.get(value)) is None:
            need = _remembered[value] = max(_newer_parts(value), default=_VERSION_1)
        return need
    if isinstance(value, tuple | list):
        return max(map(need_of, value), default=_VERSION_1)
    if hasattr(value, "__attrs_attrs__"):
        return max(_newer_parts(value), default=_VERSION_1)
    return _VERSION_1


def _newer_parts(value: Any) -> Iterator[Need]:
    """Each part of an attrs value, or of an enum's member, that version 1 lacks."""
    kind: type = type(value)
    if isinstance(value, PageTableLayout) and not kind.__module__.startswith("tokenplane."):
        kind = PageTableLayout  # A plugin answered with a subclass of its own, and must get it back.
    since, fields = _look_up(kind)
    if since > 1:
        yield Need(since, kind.__name__)
    for name, entries, unset in fields:
        member = getattr(value, name)
        if type(member) is type(unset) and member == unset:
            continue
        version, allowed = _first_entry(entries, member)
        if version > since:
            quoted = f" {member!r}" if isinstance(member, str) else ""
            yield Need(version, f"{kind.__name__}.{name}{quoted}")
        has_parts = allowed is not catalogue.opaque and type(member) not in _PLAIN_TYPES
        if has_parts and (need := need_of(member)).version > 1:
            yield need


def _first_entry(entries: list[tuple[int, catalogue.Allowed]], member: object) -> tuple[int, catalogue.Allowed]:
    for version, allowed in entries:
        if allowed(member):
            return version, allowed
    return UNLISTED, catalogue.opaque


@functools.cache
def _look_up(kind: type) -> tuple[int, list[_Field]]:
    """The version that added a class, and the entries of its fields. A subclass inherits none of them."""
    listed = {version: classes[kind] for version, classes in sorted(catalogue.ADDED_IN.items()) if kind in classes}
    since = min(listed, default=UNLISTED)
    defaults = {field.name: field.default for field in attrs.fields(kind)} if attrs.has(kind) else {}
    for entries_by_name in listed.values():
        for name in entries_by_name:
            defaults.setdefault(name, False)  # An entry may name a property that tells a new case from the old ones.
    fields = []
    for name, default in defaults.items():
        entries = [(version, names[name]) for version, names in listed.items() if name in names]
        is_original = name in listed.get(since, ())
        fields.append(_Field(name, entries, attrs.NOTHING if is_original else default))
    return since, fields
