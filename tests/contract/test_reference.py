"""docs/reference.md is what core's source gives, and leaves nothing out."""

import inspect
import re

import attrs
import pytest

import tokenplane as tp
from tests.contract import reference
from tests.contract.enforcers import ENFORCERS
from tests.contract.shown import HOOKS
from tokenplane import checks, kernels

TEXT = reference.PAGE.read_text(encoding="utf-8")
CLASSES = [value for m in (tp, kernels) for name in m.__all__ if attrs.has(value := getattr(m, name))]


def test_the_page_is_up_to_date():
    assert reference.page() == TEXT, "run `python -m tests.contract.reference`"


def test_it_names_every_public_name_and_hook():
    names = [*tp.__all__, *kernels.__all__, *checks.__all__, *HOOKS]
    assert [name for name in names if not re.search(rf"(?m)^(###|\|) `{name}\b", TEXT)] == []


@pytest.mark.parametrize("cls", [tp.Backend, tp.Device, *CLASSES], ids=lambda cls: cls.__name__)
def test_every_field_has_a_type_and_every_member_a_docstring(cls):
    fields = [] if cls.__name__ in reference.OPAQUE else reference.field_rows(cls)
    assert [name for name, kind, _, meaning in fields if not (kind and meaning)] == []
    assert [name for name, meaning in reference.method_rows(cls) if not meaning] == []


def test_the_engine_was_seen_to_use_every_kernel():
    for cls in kernels.BASIC:
        section = TEXT.split(f"### `{cls.__name__}`\n")[1].split("###")[0]
        assert not re.search(r"(?m)\| `Buffer` \|.*\| None \|$", section), cls


def test_the_limits_that_core_is_said_to_enforce_are_those_that_it_reads():
    source = "".join(map(inspect.getsource, (tp.Capabilities.check_buffer, tp.Capabilities.stores, tp.Device)))
    read = set(re.findall(r"(?=(?:self|capabilities)\.(\w+))", source)) & set(attrs.fields_dict(tp.Capabilities))
    with_whole_page_writes = {"whole_page_writes", "chunk_alignment"}
    assert read == {*ENFORCERS["Core refuses"][1], *ENFORCERS["Core falls back"][1], *with_whole_page_writes}
