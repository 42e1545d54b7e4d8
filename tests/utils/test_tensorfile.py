import contextlib
import itertools
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from odin.utils import tensorfile
from odin.utils.tensorfile import FormatError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


def write_raw(path, document, entries=None, data=b""):
    header = json.dumps({"__metadata__": {"odin": document}, **(entries or {})}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def test_any_layout_survives_and_other_readers_agree(path):
    grid = np.arange(12.0).reshape(3, 4)
    arrays = {
        "transposed": grid.T,
        "strided": grid[::-1, ::2],
        "broadcast": np.broadcast_to(np.int32(3), (2, 2)),
        "scalar": np.float32(1.5),
        "big-endian": grid.astype(">f4"),
        "empty": np.zeros((0, 3), np.int64),
        "flag": np.array(True),
    }
    tensorfile.write(path, "weights", 1, {"note": ['é"[', None]}, arrays)
    document, loaded = tensorfile.read(path, "weights", 2)
    assert document == {"kind": "weights", "version": 1, "note": ['é"[', None]}
    for result in (loaded, load_file(path)):
        assert result.keys() == arrays.keys()
        for name, array in arrays.items():
            assert (result[name].shape, result[name].dtype.name) == (array.shape, array.dtype.name)
            np.testing.assert_array_equal(result[name], array)
    assert all(array.flags.writeable for array in loaded.values())
    assert tensorfile.read_header(path)[1]["transposed"] == ("float64", (4, 3))


def test_no_arrays_and_a_home_path(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tensorfile.write("~/file", "model", 1, {}, {})
    assert (tmp_path / "file").exists()
    assert tensorfile.read("~/file", "model", 1) == ({"kind": "model", "version": 1}, {})


def test_equal_content_gives_equal_bytes_and_the_usual_mode(path, tmp_path):
    tensorfile.write(path, "model", 1, {"a": 1, "b": 2}, {"x": [1.0], "y": [2.0]})
    first = path.read_bytes()
    tensorfile.write(path, "model", 1, {"a": 1, "b": 2}, {"y": [2.0], "x": [1.0]})
    assert path.read_bytes() == first
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize(
    ("document", "arrays", "message"),
    [
        ({}, {"__metadata__": [1]}, "cannot name an array"),
        ({}, {"x": ["text"]}, "array 'x' has dtype"),
        ({"kind": "other"}, {}, "own keys"),
        ({"deep": json.loads("[" * 200 + "]" * 200)}, {}, "nests more than"),
        ({"long": "x" * 5000}, {}, "too large"),
    ],
)
def test_a_refused_write_keeps_the_old_file(path, monkeypatch, document, arrays, message):
    monkeypatch.setattr(tensorfile, "MAX_HEADER_BYTES", 4000)
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match=message):
        tensorfile.write(path, "model", 1, document, arrays)
    assert path.read_bytes() == b"old"
    assert os.listdir(path.parent) == [path.name]


def test_a_file_cut_anywhere_is_reported(path):
    tensorfile.write(path, "model", 1, {}, {"x": np.ones(4)})
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(FormatError, match="cut off"):
            tensorfile.read(path, "model", 1)


def test_foreign_files_are_reported(path):
    save_file({"x": np.ones(2)}, path)
    with pytest.raises(FormatError, match="another program"):
        tensorfile.read(path, "model", 1)
    path.write_bytes(pickle.dumps(list(range(20))))
    with pytest.raises(FormatError, match="not an ODIN file"):
        tensorfile.read(path, "model", 1)
    with pytest.raises(FormatError, match="folder"):
        tensorfile.read(path.parent, "model", 1)
    with pytest.raises(FileNotFoundError):
        tensorfile.read(path.parent / "missing", "model", 1)


def test_oversized_files_are_reported(path, monkeypatch):
    path.write_bytes((2**40).to_bytes(8, "little") + b"{}")
    with pytest.raises(FormatError, match="too large"):
        tensorfile.read(path, "model", 1)
    path.unlink()
    tensorfile.write(path, "model", 1, {}, {"x": np.ones(100)})
    monkeypatch.setattr(os, "sysconf", lambda name: 16)
    with pytest.raises(FormatError, match="256 bytes of memory"):
        tensorfile.read(path, "model", 1)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ('{"kind": "weights", "version": 1}', "kind 'weights', but 'model'"),
        ('{"kind": "model", "version": 2}', "version 2.*Upgrade"),
        ('{"kind": "model", "version": true}', "lacks a kind or a format version"),
        ("[]", "lacks a kind"),
        ("{", "not JSON"),
        ('["\\\\", "]]\\"]",' + "[" * 100_000, "nests more than"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_documents_are_reported(path, document, message):
    write_raw(path, document)
    with pytest.raises(FormatError, match=message):
        tensorfile.read(path, "model", 1)


@pytest.mark.parametrize(
    ("dtype", "shape", "size"),
    [("BF16", [1], 2), ("U8", [1] * 100, 1), ("U8", [0, 2**63], 0), ("F32", [2**40], 4)],
)
def test_bad_arrays_are_reported(path, dtype, shape, size):
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}
    write_raw(path, '{"kind": "model", "version": 1}', {"x": entry}, bytes(size))
    with pytest.raises(FormatError, match=r"array 'x'|damaged"):
        tensorfile.read(path, "model", 1)


def test_bools_are_normalised(path):
    entry = {"dtype": "BOOL", "shape": [2], "data_offsets": [0, 2]}
    write_raw(path, '{"kind": "model", "version": 1}', {"x": entry}, b"\x07\x00")
    assert tensorfile.read(path, "model", 1)[1]["x"].tobytes() == b"\x01\x00"


def accepted_flips(path, kind, data, positions):
    """What `read` gives for each copy of `data` with one bit flipped that it does not refuse."""
    path.write_bytes(data)
    for position, bit in itertools.product(positions, range(8)):
        with path.open("r+b") as file:  # a file that is emptied first waits for the disk
            file.write(data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :])
        with contextlib.suppress(FormatError):
            yield position, tensorfile.read(path, kind, 9)


@pytest.mark.parametrize("kind", ["model", "weights", "checkpoint"])
def test_every_flipped_bit_is_reported(path, kind):
    arrays = {"w": np.float32([1.5]), "none": np.zeros((0, 3)), "flag": np.array([True])}
    tensorfile.write(path, kind, 1, {"rate": 0.25}, arrays)
    data = path.read_bytes()
    assert not list(accepted_flips(path, kind, data, range(len(data))))


def test_a_changed_shape_or_dtype_is_reported(path):
    tensorfile.write(path, "model", 1, {}, {"x": np.ones((2, 3), "float32")})
    data = path.read_bytes()
    for old, new in [(b"[2,3]", b"[3,2]"), (b"F32", b"I32")]:
        path.write_bytes(data.replace(old, new))
        with pytest.raises(FormatError, match="has changed since"):
            tensorfile.read(path, "model", 1)


@pytest.mark.parametrize(
    ("kind", "name", "changes"),
    [
        ("weights", "nnet/fixtures/weights_v1.safetensors", []),
        ("checkpoint", "training/fixtures/checkpoint_v1.safetensors", [(b"Adam", b"Edam")]),
    ],
)
def test_the_first_releases_checksums_are_still_checked(path, kind, name, changes):
    data = (Path(__file__).parents[1] / name).read_bytes()
    path.write_bytes(data)
    assert tensorfile.read(path, kind, 1)[1]
    assert not list(accepted_flips(path, kind, data, [len(data) - 1]))
    for old, new in [(b"checksums", b"checksumz"), *changes]:
        path.write_bytes(data.replace(old, new))
        with pytest.raises(FormatError, match="is damaged"):
            tensorfile.read(path, kind, 1)


@pytest.mark.parametrize(
    "write_other",
    [
        lambda path: tensorfile.write(path, "model", 1, {}, {}),
        lambda path: tensorfile.write(path, "checkpoint", 1, {}, {}),
        lambda path: save_file({"weights": np.ones(2)}, path, metadata={"format": "pt"}),
        lambda path: path.write_bytes(pickle.dumps(np.ones(2))),
        lambda path: path.write_text("my notes"),
    ],
    ids=["model", "checkpoint", "foreign safetensors", "pickle", "text"],
)
def test_a_file_of_another_format_or_kind_is_not_replaced(path, write_other):
    write_other(path)
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match=r"is not an ODIN weights file.*another name"):
        tensorfile.write(path, "weights", 1, {}, {"x": np.ones(2)})
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


@pytest.mark.parametrize("kept", [None, 80, 0], ids=["whole", "cut off", "empty"])
def test_a_file_of_the_same_kind_is_replaced(path, kept):
    tensorfile.write(path, "weights", 2, {}, {"old": np.zeros(3)})
    path.write_bytes(path.read_bytes()[:kept])
    tensorfile.write(path, "weights", 1, {}, {"new": np.ones(2)})
    assert list(tensorfile.read(path, "weights", 1)[1]) == ["new"]


def test_a_link_is_judged_by_its_target_and_a_pipe_is_not_replaced(path):
    path.write_text("my notes")
    (link := path.with_name("link")).symlink_to(path)
    os.mkfifo(pipe := path.with_name("pipe"))
    for name in (link, pipe):
        with pytest.raises(FileExistsError, match=name.name):
            tensorfile.write(name, "weights", 1, {}, {})
    assert path.read_text() == "my notes" and pipe.is_fifo()
