import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_example_generates_what_it_learnt_from_the_file_alone(tmp_path, monkeypatch, capsys):
    main = runpy.run_path(str(EXAMPLES / "deploy.py"))["main"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    Path("text").write_text("abcab " * 5)
    main(["text", "--steps", "150", "--units", "32", "--sample", "1"])
    assert "h  from next_h" in capsys.readouterr().out
    monkeypatch.setitem(sys.modules, "char_rnn", None)
    main(["--model", "char_rnn.safetensors", "--prompt", "abcab abc", "--sample", "8"])
    assert capsys.readouterr().out.endswith("abcab abcab abcab\n")
    with pytest.raises(SystemExit):
        main(["--model", "char_rnn.safetensors", "--prompt", "z"])
    assert "never seen the characters ['z']" in capsys.readouterr().err
