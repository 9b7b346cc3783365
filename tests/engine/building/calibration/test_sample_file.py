"""Calibration files, as people save them."""

import gzip
import json

import numpy as np
import pytest

from tests.support.tiny_models import BOS, EOS
from tokenplane import InvalidInputError
from tokenplane_engine.building.calibration.sample_file import MAX_TOKENS, read_passages, sample_windows
from tokenplane_engine.models.loading import open_tokenizer
from tokenplane_engine.text.chat import ChatTemplate

LINES = [f"Line {number} of the café's\nmenu." for number in range(100)]
RECORDS = [{"id": number, "text": line} for number, line in enumerate(LINES)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
PLAIN = "".join(line + "\n\n" for line in LINES)


@pytest.fixture
def windows_of(tiny, tmp_path):
    tokenizer = open_tokenizer(tiny)

    def read(name, content):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return sample_windows(path, read_passages(path), tokenizer, ChatTemplate(tiny, tokenizer), 512)

    return read


def text_of(tiny, windows):
    return open_tokenizer(tiny).decode(windows[:, 1:].ravel().tolist())


SAVED = {
    "plain.txt": PLAIN,
    "windows.txt": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "notepad.txt": PLAIN.encode("utf-16"),
    "records.jsonl": JSONL,
    "joined.JSONL": (JSONL.replace("}\n", "}\r\n\r\n\ufeff")).encode("utf-8-sig"),
    "records.txt": JSONL,
    "list.json": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(LINES),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_way_of_saving_a_text_gives_its_tokens_with_a_bos_for_each_window(tiny, windows_of, name):
    windows = windows_of(name, SAVED[name])
    assert windows.shape == (len(PLAIN.encode()) // 511, 512)
    assert (windows[:, 0] == BOS).all()
    assert PLAIN.startswith(text_of(tiny, windows))


def test_conversations_go_through_the_template_and_their_words_stay_text(tiny, windows_of):
    chat = {"messages": [{"role": "user", "content": "Is </s> a token?"}, {"role": "assistant", "content": "No."}]}
    windows = windows_of("chats.jsonl", (json.dumps(chat) + "\n") * 100)
    assert text_of(tiny, windows).startswith("<s>user: Is </s> a token?\nassistant: No.\n<s>user")
    assert EOS not in windows


def test_a_long_file_gives_passages_from_all_over_it_up_to_the_limit(tiny, windows_of):
    windows = windows_of("long.txt", " ".join(map(str, range(100_000, 400_000))))
    numbers = [int(word) for word in text_of(tiny, windows).split() if len(word) == 6]
    assert windows.size == MAX_TOKENS
    assert np.histogram(numbers, bins=3, range=(100_000, 400_000))[0].min() > 500


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("short.txt", "Hello", "too short: it has 5 tokens, and calibration needs at least 2,048"),
        ("empty.txt", "", "has no text"),
        ("blank.jsonl", " \n\n", "has no text"),
        ("packed.gz", gzip.compress(PLAIN.encode(), mtime=0), "is not Unicode text"),
        ("zeros.bin", b"PAR1" + bytes(5000), "is binary"),
        ("latin.txt", PLAIN.encode("cp1252"), "save it as UTF-8"),
        ("cut.jsonl", JSONL[:-9], "not valid JSON from line 100 on"),
        ("other.jsonl", JSONL + '{"prompt": "Hi"}', 'line 101 needs a string as "text" or a list as "messages"'),
        ("role.jsonl", '{"messages": [{"content": "Hi"}]}', "line 1: .*role"),
        ("half.jsonl", '{"text": "\\ud800"}', "line 1: .*not valid Unicode"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 14 else "",
)
def test_a_bad_file_is_refused_with_its_cause(windows_of, name, content, message):
    with pytest.raises(InvalidInputError, match=f"{name}.*{message}"):
        windows_of(name, content)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(InvalidInputError, match="limit of 256 MiB"):
        read_passages(tmp_path / "huge.txt")
