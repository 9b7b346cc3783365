"""`--help` and `--version`."""

import re
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from tests.support.paths import ROOT
from tokenplane_engine.frontends.cli.app import build_app

APP = build_app(None)
COMMANDS = typer.main.get_command(APP).commands
VERSION = re.search(r'(?m)^version = "(.*)"', (ROOT / "engine/pyproject.toml").read_text())[1]


def page_of(*words):
    return CliRunner().invoke(APP, words, prog_name="tokenplane", env={"COLUMNS": "80"}).output


def flowed(text):
    return " ".join(text.split())


def sections_of(page):
    """Return the options under each title, in the page's order."""
    sections = re.findall(r"(?m)^(\S.*):\n((?:  .*\n)+)", page)
    return {title: re.findall(r"(?m)^  (--[\w-]+)", rows) for title, rows in sections if title != "Arguments"}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_is_whole_in_80_columns(name):
    page = page_of(name, "--help")
    assert max(map(len, page.splitlines())) <= 80
    assert max(len(line) - len(line.lstrip()) for line in page.splitlines()) <= 30  # Descriptions get the rest.
    assert len(sections_of(page)["Options"]) <= 14
    assert flowed(COMMANDS[name].help) in flowed(page)
    for parameter in COMMANDS[name].params:
        assert flowed(parameter.help) in flowed(page)
        if parameter.param_type_name == "option":
            assert {*parameter.opts, *parameter.secondary_opts} <= set(re.findall(r"--?[\w-]+", page))


@pytest.mark.parametrize(
    ("name", "common"),
    [
        ("chat", {"--system", "--temperature", "--max-tokens", "--backend", "--quantization"}),
        ("generate", {"--chat", "--temperature", "--max-tokens", "--backend"}),
        ("bench", {"--work", "--json", "--backend"}),
    ],
)
def test_a_few_common_options_come_first_and_the_rest_in_groups(name, common):
    sections = sections_of(page_of(name, "--help"))
    assert next(iter(sections)) == "Options"
    assert common <= set(sections["Options"])
    assert "--block-size" in sections["KV cache and batching"]


@pytest.mark.parametrize("words", [["--help"], []])
def test_the_programs_help_describes_each_command_in_80_columns(words):
    page = page_of(*words)
    assert max(map(len, page.splitlines())) <= 80
    assert "--version" in page
    for name, command in COMMANDS.items():
        summary = command.help.split("\n\n")[0]
        assert flowed(f"{name} {summary}") in flowed(page)


def test_the_version_needs_no_heavy_import():
    command = [sys.executable, "-X", "importtime", "-m", "tokenplane_engine", "--version"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.stdout == page_of("--version") == f"tokenplane {VERSION}\n"
    assert "tokenplane_engine.frontends.cli.app" in imported
    assert not imported & {"numpy", "typer", "tokenplane", "prompt_toolkit"}
