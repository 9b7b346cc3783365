"""Reads a calibration file: plain text, or JSON records that each have a text or a conversation."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokenplane import Array, InvalidInputError, TokenplaneError, checks
from tokenplane_engine.files import read_text
from tokenplane_engine.text.chat import ChatTemplate
from tokenplane_engine.text.tokenizer import Tokenizer

MIN_TOKENS = 2048
MAX_TOKENS = 34816
"""The most that is taken from a file: 32,768 to calibrate with, and those that are held out."""

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_STARTS_WITH_RECORD = re.compile(r'\s*\[?\s*\{(?s:.{0,1000}?)"(text|messages)"\s*:')
_BETWEEN_RECORDS = re.compile(r"[\s\ufeff]*")  # `cat` keeps BOMs.
_PASSAGE = re.compile(r"(?s).{1,2000}\S{0,100}")
_PASSAGE_TOKENS = 4096
"""The most that one conversation gives."""


class Passage(NamedTuple):
    """A part of a file that is taken or left as a whole."""

    origin: str
    text: str = ""
    messages: list[Any] | None = None
    tools: list[Any] | None = None


def read_passages(path: Path) -> list[Passage]:
    """Read and check a file. That needs no model."""
    checks.require(path.is_file(), f'calibration must be a file of text or "self", and there is no file {path}')
    text = read_text(path)
    checks.require("\0" not in text, f"{path} is binary: calibration needs plain text or JSONL")
    if path.suffix.lower() in _JSON_SUFFIXES or _STARTS_WITH_RECORD.match(text):
        passages = [passage for origin, record in _records(path, text) for passage in _of_record(origin, record)]
    else:
        passages = _of_text(str(path), text)
    checks.require(passages, f"{path} has no text: calibration needs at least {MIN_TOKENS:,} tokens")
    return passages


def sample_windows(
    path: Path, passages: list[Passage], tokenizer: Tokenizer, template: ChatTemplate, window: int
) -> Array:
    """Return [windows, window] of tokens. Of a long file, only passages from all over it are encoded."""
    taken: dict[int, list[int]] = {}
    count = 0
    for index in map(int, np.random.default_rng(0).permutation(len(passages))):
        taken[index] = _encode(passages[index], tokenizer, template)
        count += len(taken[index])
        if count >= MAX_TOKENS:
            break
    if count < MIN_TOKENS:
        raise InvalidInputError(
            f"{path} is too short: it has {count:,} tokens, and calibration needs at least {MIN_TOKENS:,}. "
            'Add text, or use "self"'
        )
    tokens = np.array([token for index in sorted(taken) for token in taken[index]], np.int32)
    has_bos = tokenizer.encode("")[:1] == [tokenizer.bos_id]
    width = window - 1 if has_bos else window
    count = min(len(tokens) // width, MAX_TOKENS // window)
    windows = tokens[: count * width].reshape(count, width)
    if has_bos:
        return np.insert(windows, 0, tokenizer.encode("")[0], axis=1)
    return windows


def _records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Yield each record, with words that locate it. Records follow each other, or are in a list."""
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InvalidInputError(f"{path} is not valid JSON from line {line} on: {error}") from None
        if isinstance(value, list):
            yield from ((f"{path}, record {number}", record) for number, record in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _of_record(origin: str, record: Any) -> list[Passage]:
    if isinstance(record, str):
        return _of_text(origin, record + "\n\n")
    if isinstance(record, dict) and isinstance(record.get("messages"), list) and record["messages"]:
        return [Passage(origin, messages=record["messages"], tools=record.get("tools") or None)]
    if isinstance(record, dict) and isinstance(record.get("text"), str):
        return _of_text(origin, record["text"] + "\n\n")
    raise InvalidInputError(f'{origin} needs a string as "text" or a list as "messages", and is {record!r:.80}')


def _of_text(origin: str, text: str) -> list[Passage]:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return [Passage(origin, part) for part in _PASSAGE.findall(text) if not part.isspace()]


def _encode(passage: Passage, tokenizer: Tokenizer, template: ChatTemplate) -> list[int]:
    try:
        if passage.messages is None:
            return tokenizer.encode(passage.text, add_special_tokens=False)
        prompt = template.prompt(passage.messages, passage.tools, {"add_generation_prompt": False})
        assert prompt._chat is not None
        return tokenizer.encode_chat(prompt._chat.text, prompt._chat, add_special_tokens=False)[:_PASSAGE_TOKENS]
    except TokenplaneError as error:
        raise type(error)(f"{passage.origin}: {error}") from None
