"""Reading a file of requests."""

import json
import os
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.batch_files import CHAT, request, write_lines
from tokenplane import InvalidInputError
from tokenplane_engine.frontends.batch import input_file
from tokenplane_engine.frontends.batch.entries import read_entries
from tokenplane_engine.frontends.batch.input_file import InputFile
from tokenplane_engine.frontends.batch.records import make_record


def entries_of(path):
    return list(read_entries(InputFile.find(path)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_reads_alike_however_it_was_saved(source, target, encoding, end):
    requests = [request(0, prompt="a\u2028b\x85c 😀"), request(1)]
    first, second = (json.dumps(one, ensure_ascii=False) for one in requests)
    source.write_bytes(end.join(["", f"  {first}\t", " ", f"\ufeff{second}"]).encode(encoding))
    assert [(e.line, e.custom_id, e.url, e.body, e.problem) for e in entries_of(source)] == [
        (line, one["custom_id"], one["url"], one["body"], None) for line, one in zip((2, 4), requests, strict=True)
    ]
    assert (
        InputFile.find(source).survey()
        == InputFile.find(write_lines(target, [b"", requests[0], b"", requests[1]])).survey()
    )


@pytest.mark.parametrize(
    ("line", "code", "words", "custom_id"),
    [
        (b'{"custom_id": "a", "meth', "invalid_json_line", "not valid JSON", None),
        (b'{"custom_id": "caf\xe9"}', "invalid_json_line", "byte 19 is not Unicode", None),
        (b'{"custom_id": NaN}', "invalid_json_line", "not valid JSON", None),
        (b'{"a":' * 100_000, "invalid_json_line", "not valid JSON", None),
        (b"{", "invalid_json_line", "not indented JSON", None),
        ("text", "invalid_json_line", 'one JSON object, not "text"', None),
        ([request(5)], "invalid_json_line", "not an array", None),
        (request(5)["body"], "missing_required_parameter", "custom_id is missing", None),
        (request(5) | {"custom_id": 5}, "invalid_value", "custom_id must be a string, not 5", None),
        (request(5) | {"method": "GET"}, "invalid_value", "method must be POST, not 'GET'", "id-5"),
        (request(5) | {"url": "/v1/moderations"}, "invalid_value", f"url must be one of {CHAT}", "id-5"),
        (request(5) | {"url": {}}, "invalid_value", "url must be", "id-5"),
        (request(5) | {"body": "{}"}, "invalid_value", "body must be an object", "id-5"),
        (request(0), "duplicate_custom_id", "already that of line 1", "id-0"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_is_named_and_spoils_no_other(source, line, code, words, custom_id):
    before, bad, after = entries_of(write_lines(source, [request(0), line, request(1)]))
    assert (bad.line, bad.problem.code, bad.custom_id) == (2, code, custom_id)
    assert words in bad.problem.message
    assert (before.body, after.body) == (request(0)["body"], request(1)["body"])


@pytest.mark.parametrize("letter", ["a", "é"])
def test_the_limit_on_a_line_is_in_bytes_and_exact(source, monkeypatch, letter):
    fits = json.dumps(request(0, prompt=letter * 300), ensure_ascii=False).encode()
    monkeypatch.setattr(input_file, "MAX_LINE_BYTES", len(fits))
    write_lines(source, [fits.replace(b"id-0", b"id-00"), fits + b"\r", fits * 400, request(1)])
    assert [(entry.line, entry.problem and entry.problem.code) for entry in entries_of(source)] == [
        (1, "line_too_long"), (2, None), (3, "line_too_long"), (4, None),
    ]  # fmt: skip


def test_a_huge_line_is_passed_over_without_being_held(source):
    with source.open("wb") as file:
        file.write(b'{"custom_id": "')
        file.seek(6 * input_file.MAX_LINE_BYTES)
        file.write(b"\n" + json.dumps(request(0)).encode())
    tracemalloc.start()
    try:
        huge, good = entries_of(source)
        assert tracemalloc.get_traced_memory()[1] < 3 * input_file.MAX_LINE_BYTES
    finally:
        tracemalloc.stop()
    assert "limit of 16 MiB" in huge.problem.message
    assert (good.line, good.custom_id) == (2, "id-0")


def test_a_file_that_changes_while_it_is_read_stops_the_reading(source):
    entries = read_entries(InputFile.find(write_lines(source, map(request, range(3)))))
    next(entries)
    write_lines(source, [request(7)])
    with pytest.raises(InvalidInputError, match="changed while the job was reading it"):
        next(entries)


def test_what_cannot_be_read_twice_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("pipe", "not a regular file"), (".", "not a regular file"), ("none", "No such file")):
        with pytest.raises(InvalidInputError, match=cause):
            InputFile.find(tmp_path / name)


def test_utf16_that_is_cut_short_is_refused(source):
    source.write_bytes(json.dumps(request(0)).encode("utf-16")[:-1])
    with pytest.raises(InvalidInputError, match="not Unicode text"):
        InputFile.find(source).survey()


_TEXTS = st.lists(st.sampled_from('a"\\\0\né\ud800😀'), max_size=4).map("".join)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_TEXTS, inner, max_size=2),
    max_leaves=4,
)
_GOOD = json.dumps(request(2)).encode()
_LINES = st.one_of(
    st.binary(max_size=30),
    st.builds(
        lambda at, cut, new: _GOOD[:at] + new + _GOOD[at + cut :],
        st.integers(0, 170),
        st.integers(0, 9),
        st.binary(max_size=4),
    ),
    st.builds(
        lambda key, value: json.dumps(request(2) | {key: value}).encode(), st.sampled_from(list(request(2))), _VALUES
    ),
)


@settings(max_examples=150)
@given(st.lists(_LINES, max_size=6))
def test_any_bytes_between_two_requests_give_one_entry_a_line(tmp_path_factory, middle):
    path = write_lines(tmp_path_factory.getbasetemp() / "fuzz.jsonl", [request(0), *middle, request(1)])
    texts = [line.decode(errors="replace") for line in path.read_bytes().splitlines()]
    entries = entries_of(path)
    assert [entry.line for entry in entries] == [i for i, text in enumerate(texts, 1) if text.lstrip("\ufeff").strip()]
    assert (entries[0].body, entries[-1].body) == (request(0)["body"], request(1)["body"])
    for entry in entries:
        if entry.problem:
            assert json.loads(make_record("job", entry, entry.problem).data)["error"]["line"] == entry.line
        else:
            written = json.loads(texts[entry.line - 1].lstrip("\ufeff").strip())
            assert (entry.custom_id, entry.url, entry.body) == (written["custom_id"], written["url"], written["body"])


@settings(max_examples=100)
@given(
    st.sampled_from([b"", b"\xff\xfe", b"\xfe\xff", b"\xef\xbb\xbf", b"\xff\xfe\0\0", b"\0"]), st.binary(max_size=24)
)
def test_any_file_is_read_or_refused_as_a_whole_before_any_work(tmp_path_factory, start, rest):
    path = tmp_path_factory.getbasetemp() / "fuzz-whole.jsonl"
    path.write_bytes(start + rest)
    try:
        count, _ = InputFile.find(path).survey()
    except InvalidInputError:
        assert not json.detect_encoding(start + rest).startswith("utf-8")
    else:
        assert len([entry for entry in entries_of(path) if entry.problem]) == count
