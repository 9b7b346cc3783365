"""The GGUF container: metadata, split files, and files that are damaged or are no model."""

import os
import struct
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.support.published import published_files
from tests.support.tiny_gguf import Type, write_gguf
from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError
from tokenplane_engine.checkpoints.gguf import header, read_gguf

TENSORS = {f"w{index}": (np.full((2, 3), index, np.float32), Type.F32) for index in range(5)}
UINT8, UINT32, FLOAT32, STRING, ARRAY = 0, 4, 6, 8, 9


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, kind, value):
    return text(name) + struct.pack("<I", kind) + value


def array(name, kind, count, values=b""):
    return key(name, ARRAY, struct.pack("<IQ", kind, count) + values)


def tensor(name=b"w", shape=(8,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


LLAMA = key(b"general.architecture", STRING, text(b"llama"))
SOUND = (tensor(),)


def by_hand(*keys, tensors=SOUND, version=3, counts=None, architecture=LLAMA):
    """A file as the specification lays it out, with 64 bytes of tensors."""
    keys = [entry for entry in (architecture, *keys) if entry]
    start = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(tensors), len(keys)))) + b"".join([*keys, *tensors])
    return start + bytes(-len(start) % 32) + np.arange(16, dtype=np.float32).tobytes()


def read_bytes(folder, data):
    (folder / "m.gguf").write_bytes(data)
    return read_gguf(folder / "m.gguf")


@pytest.mark.parametrize("version", [3, 2])
def test_a_file_written_by_hand_is_read(version, tmp_path):
    file = read_bytes(tmp_path, by_hand(tensors=[tensor(b"a", (3, 2)), tensor(b"b", offset=32)], version=version))
    assert file.architecture == "llama"
    assert file.tensors["a"].load().tolist() == [[0, 1, 2], [3, 4, 5]]
    assert file.tensors["b"].load().tolist() == list(range(8, 16))


def test_every_type_of_value_comes_back_as_plain_python(tmp_path):
    values = {
        "UINT8": 255, "INT8": -128, "UINT16": 65535, "INT16": -3, "UINT32": 2**32 - 1, "INT32": -5, "UINT64": 2**64 - 1,
        "INT64": -(2**63), "FLOAT32": 0.25, "FLOAT64": 0.1, "BOOL": True, "STRING": "é\0\n",
    }  # fmt: skip
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    for name, value in values.items():
        writer.add_key_value(name, value, gguf.GGUFValueType[name])
        writer.add_key_value(f"{name}s", [value] * 2, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    metadata = header.read_header(tmp_path / "m.gguf").metadata
    for name, value in values.items():
        assert (metadata[name], metadata[f"{name}s"], type(metadata[name])) == (value, [value] * 2, type(value))


@pytest.mark.slow
def test_a_published_vocabulary_is_read_as_the_package_reads_it():
    path = published_files() / "ggml-vocab-llama-spm.gguf"
    fields = gguf.GGUFReader(path).fields
    expected = {name: field.contents() for name, field in fields.items() if not name.startswith("GGUF.")}
    assert header.read_header(path).metadata == expected
    with pytest.raises(InvalidInputError, match="holds no tensors"):
        read_gguf(path)


@pytest.mark.parametrize("alignment", [8, 4096])
def test_the_files_own_alignment_is_followed(alignment, tmp_path):
    file = read_gguf(write_gguf(tmp_path / "m.gguf", {}, TENSORS, alignment=alignment))
    assert [weight.load().tolist() for weight in file.tensors.values()] == [
        rows.tolist() for rows, _ in TENSORS.values()
    ]


def test_a_note_in_another_encoding_does_not_stop_a_model(tmp_path):
    file = read_bytes(tmp_path, by_hand(key(b"quantize.imatrix.file", STRING, text("C:\\é".encode("cp1252")))))
    assert file.metadata["quantize.imatrix.file"] == "C:\\\ufffd"


REFUSED = {
    "it is empty": b"",
    "not a GGUF file .*DOCTYP": b"<!DOCTYPE html>",
    "git-lfs pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "GGML format that came before": b"tjgg" + bytes(40),
    "version 1 is not supported": by_hand(version=1),
    "version 4 is not supported": by_hand(version=4),
    "big-endian": by_hand(version=3 << 24),
    "ends within its header": by_hand()[:20],
    "ends within general.architecture": by_hand()[:66],
    "lists 32 bytes of tensors, and it holds 31": by_hand()[:-33],
    "9,223,372,036,854,775,808 tensors": by_hand(counts=(2**63, 1)),
    "1,099,511,627,776 metadata keys": by_hand(counts=(1, 2**40)),
    "a metadata key is 1,099,511,627,776 bytes long": by_hand(struct.pack("<Q", 2**40)),
    "ends within name": by_hand(key(b"name", STRING, struct.pack("<Q", 2**62))),
    "list lists 1,099,511,627,776 values": by_hand(array(b"list", UINT8, 2**40)),
    "ends within numbers": by_hand(array(b"numbers", FLOAT32, 2**22)),
    "ends within words": by_hand(array(b"words", STRING, 2**22)),
    "list is an array of arrays": by_hand(array(b"list", ARRAY, 1)),
    "name has the unknown value type 13": by_hand(key(b"name", 13, b"")),
    "the key general.architecture twice": by_hand(LLAMA),
    "not printable": by_hand(key(b"\x1b[2J", UINT8, b"1")),
    "tokenizer.ggml.tokens holds .* not UTF-8": by_hand(array(b"tokenizer.ggml.tokens", STRING, 1, text(b"\xff"))),
    "general.alignment is 0,": by_hand(key(b"general.alignment", UINT32, bytes(4))),
    "general.alignment is 48,": by_hand(key(b"general.alignment", UINT32, struct.pack("<I", 48))),
    "general.alignment is '32'": by_hand(key(b"general.alignment", STRING, text(b"32"))),
    "w has 5 axes": by_hand(tensors=[tensor(shape=(1,) * 5)]),
    "w has the empty shape": by_hand(tensors=[tensor(shape=(2**60, 0))]),
    "of tensors, and it holds 64": by_hand(tensors=[tensor(shape=(2**32, 2**32))]),
    "w has rows of 8, but Q4_K has blocks of 256": by_hand(tensors=[tensor(kind=12)]),
    "w has ggml type 31": by_hand(tensors=[tensor(kind=31)]),
    "b starts at 0, but .* at 32": by_hand(tensors=[tensor(), tensor(b"b")]),
    "b starts at 4, but .* at 32": by_hand(tensors=[tensor(shape=(1,)), tensor(b"b", offset=4)]),
    "w starts at 1,099,511,627,776": by_hand(tensors=[tensor(offset=2**40)]),
    "tensor w is twice": by_hand(tensors=[tensor(), tensor(offset=32)]),
    "split.count is 'two'": by_hand(key(b"split.count", STRING, text(b"two"))),
    "has no general.architecture": by_hand(architecture=None),
    "general.architecture cannot be 7": by_hand(architecture=key(b"general.architecture", UINT8, b"\7")),
    "holds no tensors": by_hand(tensors=[]),
    "LoRA adapter": by_hand(key(b"general.type", STRING, text(b"adapter"))),
    "importance matrix": by_hand(key(b"general.type", STRING, text(b"imatrix")), architecture=None),
    "multimodal projector": by_hand(architecture=key(b"general.architecture", STRING, text(b"clip"))),
    "control vector": by_hand(architecture=key(b"general.architecture", STRING, text(b"controlvector"))),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_is_refused_by_name_before_memory_is_taken(cause, tmp_path):
    tracemalloc.start()
    try:
        with pytest.raises((InvalidInputError, UnsupportedError), match=cause) as refusal:
            read_bytes(tmp_path, REFUSED[cause])
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert str(tmp_path / "m.gguf") in str(refusal.value)


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    whole = by_hand(array(b"words", STRING, 2, text(b"ab") + text(b"c")), tensors=[tensor(shape=(16,))])
    assert read_bytes(tmp_path, whole).metadata["words"] == ["ab", "c"]
    for size in range(len(whole)):
        with pytest.raises(InvalidInputError, match="download it again"):
            read_bytes(tmp_path, whole[:size])


def test_the_limits_hold_in_a_file_that_is_large_enough_for_its_counts(tmp_path):
    half = header.MAX_VALUES // 2
    with pytest.raises(InvalidInputError, match="b lists 2,097,153 values, and the limit for a file is 4,194,304"):
        read_bytes(tmp_path, by_hand(array(b"a", UINT8, half, bytes(half)), array(b"b", UINT8, half + 1)))
    (path := tmp_path / "m.gguf").write_bytes(by_hand(key(b"name", STRING, struct.pack("<Q", 1 << 27))))
    os.truncate(path, 1 << 28)
    with pytest.raises(InvalidInputError, match="name takes the header past its limit of 128 MiB"):
        read_gguf(path)


@pytest.mark.parametrize("change", ["cut", "replaced", "removed"])
def test_a_file_that_changes_while_it_loads_is_refused(change, tmp_path):
    weight = read_gguf(path := write_gguf(tmp_path / "m.gguf", {}, TENSORS)).tensors["w0"]
    if change == "cut":
        os.truncate(path, path.stat().st_size - 1)
    elif change == "replaced":
        write_gguf(tmp_path / "other.gguf", {}, TENSORS).replace(path)
    else:
        path.unlink()
    with pytest.raises(InvalidInputError, match=r"changed while it was being loaded|cannot read .*m\.gguf"):
        weight.load()


def test_the_file_is_not_mapped_into_memory(tmp_path):
    file = read_gguf(write_gguf(tmp_path / "m.gguf", {}, TENSORS))
    loaded = file.tensors["w4"].load()
    assert str(file.path) not in Path("/proc/self/maps").read_text()
    assert loaded.tolist() == [[4] * 3] * 2


@pytest.fixture
def parts(tmp_path):
    """Four parts, of which the first has only the metadata."""
    write_gguf(tmp_path / "m.gguf", {"answer": 42}, TENSORS, split_max_tensors=2, small_first_shard=True)
    return sorted(tmp_path.glob("m-0000?-of-00004.gguf"))


@pytest.mark.parametrize("named", range(4))
def test_any_part_opens_the_whole_model(named, parts):
    file = read_gguf(parts[named])
    assert (list(file.paths), file.metadata["answer"]) == (parts, 42)
    assert {name: weight.load()[0, 0] for name, weight in file.tensors.items()} == {f"w{n}": n for n in range(5)}


def test_missing_parts_are_named(parts):
    parts[0].unlink()
    parts[3].unlink()
    with pytest.raises(InvalidInputError, match=f"has 4 parts, and .* lacks {parts[0].name}, {parts[3].name}"):
        read_gguf(parts[1])


def test_a_renamed_part_says_what_its_name_must_be(parts, tmp_path):
    with pytest.raises(InvalidInputError, match=r"must end in -00002-of-00004\.gguf"):
        read_gguf(parts[1].rename(tmp_path / "m.gguf"))


def test_parts_in_the_wrong_order_are_named(parts):
    parts[1].write_bytes(parts[2].read_bytes())
    with pytest.raises(InvalidInputError, match=f"{parts[1].name} does not belong .* split.no is 2, and not 1"):
        read_gguf(parts[0])


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a", "b", "c", "d", "e", "f"], "split.tensors.count is 6, and not 5"),
        (["w4", "w3", "w2", "w1", "w0"], "w0 is in both"),
    ],
)
def test_a_part_of_another_model_is_refused(names, cause, parts, tmp_path):
    others = dict.fromkeys(names, TENSORS["w0"])
    write_gguf(tmp_path / "other/m.gguf", {}, others, split_max_tensors=2, small_first_shard=True)
    (tmp_path / "other" / parts[3].name).replace(parts[3])
    with pytest.raises(TokenplaneError, match=cause):
        read_gguf(parts[0])
