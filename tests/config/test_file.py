import subprocess
import sys

import pytest

from odin import config
from odin.config.file import parse_file, write_setting

PLAIN = '# café\nbackend = "theano"  # why\nfusion = false\nseed = 0\n'


@pytest.mark.parametrize(
    "content",
    [
        *(PLAIN.encode(e) for e in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.upper().encode(),
        PLAIN.replace("=", "\uff1d").encode(),
        PLAIN.replace(" ", "\u00a0").encode(),
        ("[odin]\n" + PLAIN).encode(),
        (PLAIN + "[odin]\n" + PLAIN).encode(),
        *(("# ½ ± ¾ ─┐ C++\n" + PLAIN).encode(e) for e in ("utf-8", "utf-8-sig", "utf-16-le")),
        b"\n [ ODIN ] \n\tBackend=' PyTensor '\n Fusion = False\nodin.seed = '0'",
    ],
)
def test_spelling_and_encoding_make_no_difference(content):
    assert parse_file("odin.toml", content) == {"backend": "theano", "fusion": False, "seed": 0}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'\nbackend = "mxnet"', "line 2: .*'mxnet'.*numpy, tensorflow.*theano.*jax"),
        (b"thread = 2", "line 1: .*Did you mean 'threads'"),
        (b"backend = theano", 'not valid TOML.*backend = "theano"'),
        (b'device = "gpu', 'not valid TOML.*device = "gpu"'),
        (b"what is this", "not valid TOML"),
        (b"[global]\nseed = 1", "unexpected table"),
        (b"seed = 1\nSEED = 2", "line 2: seed is given twice"),
        (b"\x00\x00\x01\x02", "not text"),
    ],
)
def test_errors_name_the_file(project, content, message):
    (project / "odin.toml").write_bytes(content)
    with pytest.raises(config.ConfigError, match=message) as caught:
        config.get("floatx")
    assert str(project / "odin.toml") in str(caught.value)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"", b'backend = "tensorflow"\n'),
        (b"seed = 1", b'seed = 1\nbackend = "tensorflow"\n'),
        (b'# backend = "jax"\n', b'# backend = "jax"\nbackend = "tensorflow"\n'),
        (b'[odin]\r\nBACKEND="jax"  # why\r\n', b'[odin]\r\nbackend = "tensorflow"  # why\r\n'),
        (b"odin.backend = 'jax'", b'odin.backend = "tensorflow"\n'),
        (b"odin = {backend = 'jax'}", b'odin = {backend = "tensorflow"}\n'),
        (b"Backend: jax # Why", b'backend = "tensorflow" # Why\n'),
        ("backend\uff1d'jax' # Größe".encode(), 'backend = "tensorflow" # Größe\n'.encode()),
        ("# naïve\n".encode("cp1252"), '# naïve\nbackend = "tensorflow"\n'.encode()),
        ("backend = mxnet\n\nseed = 1\n".encode("utf-16"), b'backend = "tensorflow"\n\nseed = 1\n'),
    ],
)
def test_an_edit_keeps_everything_else(tmp_path, before, after):
    path = tmp_path / "odin.toml"
    path.write_bytes(before)
    write_setting(str(path), "backend", "tf")
    assert path.read_bytes() == after


def test_the_readers_are_imported_only_for_a_file(project):
    code = "import sys, odin.config; odin.config.current(); print(*sys.modules)"
    for expected in (set(), readers := {"tomllib", "chardet"}):
        loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
        assert readers.intersection(loaded) == expected
        (project / "odin.toml").write_text("seed = 1")
