"""The manual's commands exist and run, and its links lead somewhere."""

import io
import json
import re
import shlex
from pathlib import Path

import pytest
import typer

from tests.support.paths import ROOT
from tests.support.tiny_models import SMOLLM
from tokenplane_engine.frontends.cli.app import build_app

PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)


def commands(page, program):
    lines = (shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines())
    return [words[1:] for words in lines if words[:1] == [program]]


def test_every_command_parses_and_every_target_exists():
    known = typer.main.get_command(build_app(None)).commands
    rules = "".join(path.read_text() for path in (ROOT / "Makefile", *ROOT.glob("tests/**/rules.mk")))
    for page in PAGES:
        for name, *words in commands(page, "tokenplane"):
            left = known[name].make_context(name, words).args
            assert not [word for word in left if word.startswith("--")], page
        for target in re.findall(r"(?m)(?:^|`)make ([a-z-]+)", text_of(page)):
            assert f"\n{target}:" in rules, page


def run(words, tiny):
    build_app(words[0])([word.replace(SMOLLM, str(tiny)) for word in words], standalone_mode=False)


@pytest.mark.parametrize("page", ["README.md", "docs/builder.md"])
def test_the_way_to_a_chat_runs(page, tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    for words in commands(page, "tokenplane"):
        if words[0] != "serve" and not {"MODEL", "DRAFT"} & set(words):
            run(words, tiny)
    assert "new tokens" in capsys.readouterr().err


def test_the_batch_example_gives_the_record_that_is_shown(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines, shown = blocks("docs/batch.md", "json")
    Path("in.jsonl").write_text(lines)
    run(*commands("docs/batch.md", "tokenplane"), tiny)
    errors = [json.loads(line)["error"] for line in Path("out.jsonl").read_text().splitlines()]
    assert errors == [None, None, json.loads(shown)["error"]]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for target, heading in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text_of(page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists()
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", text_of(path))
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"({page})" not in text_of("README.md")] == []
