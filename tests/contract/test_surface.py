"""No public signature, hook, option or route changes incompatibly, and none becomes public by accident."""

import pytest

from tests.contract.surface import breaks, describe, read_record, surface
from tokenplane import hookspecs
from tokenplane_engine.frontends.cli import app
from tokenplane_engine.frontends.openai.schema import CompletionBody
from tokenplane_engine.frontends.openai.service import BODIES


@pytest.fixture(scope="module")
def present():
    return surface()


def test_version_1_still_holds(present):
    assert breaks(read_record(), present) == []


def test_all_that_is_public_is_recorded(present):
    new = sorted(present.keys() - read_record().keys())
    assert not new, "make these private, or promise them for good with `python -m tests.contract.surface`"


@pytest.mark.parametrize(
    ("later", "broken"),
    [
        (lambda a, b=1, *, c=2: 0, None),
        (lambda a=0, b=1, d=3, *, e=4, c=2: 0, None),
        (lambda a, b=1: 0, "f c is gone"),
        (lambda a, d=3, b=1, *, c=2: 0, "f b was `position 1"),
        (lambda a, *, b=1, c=2: 0, "is `keyword"),
        (lambda a, b=5, *, c=2: 0, "default 5"),
        (lambda a, b, *, c=2: 0, "is `position 1, required`"),
        (lambda a, b=1, *, c=2, d: 0, "f d is new and required"),
    ],
)
def test_a_changed_signature_is_judged(later, broken):
    found = breaks(dict(describe("f", lambda a, b=1, *, c=2: 0)), dict(describe("f", later)))
    assert [broken in line for line in found] == ([True] if broken else [])


def test_a_changed_hook_command_or_route_is_caught(monkeypatch):
    class Stricter(CompletionBody):
        tenant: str

    monkeypatch.setattr(hookspecs, "REQUIRED", (*hookspecs.REQUIRED, "launch"))
    monkeypatch.delattr(hookspecs, "measure_peaks")
    monkeypatch.delitem(app._MODULES, "inspect")
    monkeypatch.setitem(BODIES, "/v1/completions", Stricter)
    assert set(breaks(read_record(), surface())) >= {
        "hook launch was `optional` and is `required`",
        "hook measure_peaks is gone",
        "command inspect --json is gone",
        "route POST /v1/completions tenant is new and required",
    }
