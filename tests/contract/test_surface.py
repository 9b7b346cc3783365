"""No signature, hook, option or route that the manual shows changes incompatibly, and nothing else is promised."""

import attrs
import pytest

from tests.contract.manual import current_names, names_in, names_needed, released_names, shown_lines
from tests.contract.surface import breaks, describe, read_record, surface
from tokenplane import hookspecs
from tokenplane_engine.frontends.cli import app
from tokenplane_engine.frontends.openai.schema import CompletionBody
from tokenplane_engine.frontends.routes import ROUTES


@pytest.fixture(scope="module")
def present():
    return surface()


def test_version_1_still_holds(present):
    assert breaks(read_record(), present) == []


def test_all_that_the_manual_shows_is_recorded(present):
    new = sorted(shown_lines(present, current_names()).keys() - read_record().keys())
    assert not new, "take these out of the manual, or promise them with `python -m tests.contract.surface`"


def test_nothing_is_recorded_that_the_manual_does_not_show():
    record = read_record()
    extra = sorted(record.keys() - shown_lines(record, current_names() | released_names()).keys())
    assert not extra, "show these in the manual, or delete their lines if no released manual showed them"


def test_every_name_of_a_released_manual_is_still_recorded():
    record = read_record()
    recorded = set().union(*(names_needed(key, record) for key in record))
    assert sorted(released_names() - recorded) == []


def test_a_line_is_shown_if_the_manual_has_all_its_names_as_code():
    page = "Call `LLM(path, seed=1).generate`, which may warm up.\n```sh\ntokenplane serve --no-log-stats\n```"
    shown = {
        "tokenplane_engine.LLM": "class",
        "tokenplane_engine.LLM model": "position 0, required",
        "tokenplane_engine.LLM seed": "keyword, default 0",
        "tokenplane_engine.LLM.generate": "callable",
        "command serve --log-stats": "flag, default True",
    }
    others = {
        "tokenplane_engine.LLM threads": "keyword, default 0",
        "tokenplane_engine.LLM.warm": "callable",
        "tokenplane_engine.Other.generate": "callable",
        "command chat --log-stats": "flag, default True",
        "route GET /health": "route",
    }
    assert shown_lines(shown | others, names_in(page)) == shown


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
    monkeypatch.setitem(ROUTES, "/v1/completions", attrs.evolve(ROUTES["/v1/completions"], body=Stricter))
    assert set(breaks(read_record(), surface())) >= {
        "hook launch was `optional` and is `required`",
        "hook measure_peaks is gone",
        "command inspect --json is gone",
        "route POST /v1/completions tenant is new and required",
    }
