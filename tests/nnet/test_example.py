"""The date example learns, and draws its picture."""

import pytest

from examples import seq2seq


def test_it_learns_to_rewrite_dates(tmp_path, capsys):
    picture = tmp_path / "attention.png"
    assert seq2seq.main(["--picture", str(picture)]) >= 0.95
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert "held-out dates are exact" in capsys.readouterr().out


def test_it_refuses_a_missing_folder_before_training(tmp_path, capsys):
    with pytest.raises(SystemExit):
        seq2seq.main(["--picture", str(tmp_path / "no" / "attention.png")])
    assert "does not exist" in capsys.readouterr().err
