"""The training examples, in quick settings, and the files that they read."""

import numpy as np
import pytest

from examples import char_rnn, digits, forecast

SMALL = ["--units", "32", "--embedding", "8", "--length", "20", "--sample", "60"]


def test_char_rnn_learns_a_text_and_continues_it(tmp_path, capsys):
    line = "the quick brown fox jumps över the lazy dog\n"
    path = tmp_path / "text.txt"
    path.write_bytes((line * 40).replace("\n", "\r\n").encode("utf-16"))
    options = ["--steps", "150", "--lr", "0.02", "--temperature", "0.1"]
    assert char_rnn.main([str(path), *SMALL, *options]) < 0.2
    assert (line * 2)[:80] in capsys.readouterr().out


def test_char_rnn_has_a_text_of_its_own():
    assert char_rnn.main([*SMALL, "--steps", "60", "--lr", "0.02"]) < 3  # Guessing gives over 4.


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "No such file"), (b"", "is empty"), (b"abc", "only 3"), (bytes(99), "not text")],
)
@pytest.mark.parametrize("example", [char_rnn, forecast])
def test_a_useless_file_is_named(tmp_path, capsys, example, content, words):
    path = tmp_path / "input"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit):
        example.main([str(path)])
    error = capsys.readouterr().err
    assert str(path) in error and (words in error or "no column holds numbers" in error)


def test_digits_reaches_97_percent():
    assert digits.main(["--epochs", "6"]) >= 0.97


def test_the_forecast_beats_the_last_value(tmp_path):
    error, baseline = forecast.main(["--epochs", "4", "--plot", str(tmp_path / "plot.png")])
    assert error < baseline / 2
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def read(tmp_path, text, **options):
    (tmp_path / "series.csv").write_bytes(text.encode())
    return forecast.read_series(tmp_path / "series.csv", **options)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("date,sales\n2024-01-01,1200.5\n2024-01-02,-3\n2024-01-03,7.25\n", {}),
        ("\ufeffDatum;Wert\r\n01.02.2024;1.200,5\r\n02.02.2024;-3\r\n03.02.2024;7,25\r\n", {}),
        ("sep=;\nSales 2024;\n\nday;sales\n;EUR\n1;1 200,5 €\n2;-3\n3;7,25\nTotal;1204,75\n", {}),
        ('day,sales\n03/01/2024,7.25\n02/01/2024,(3)\n01/01/2024,"$1,200.50"\nSource: us,\n', {}),
        ("year\t2024\n1990\t1200.5\n1991\t-3\n1992\t7.25\n", {}),
        ("1200.5\n-3\n7.25\n", {}),
        ("Wert\n1200,5\n-3\n7,25\n", {"decimal": ","}),
        ("a;Price\n5;1200,500\n9;-3\n2;7,250\n", {"column": "price"}),
    ],
)  # fmt: skip
def test_forecast_reads_a_csv_however_it_was_saved(tmp_path, text, options):
    assert read(tmp_path, text, **options).tolist() == [1200.5, -3, 7.25]


def test_a_gap_keeps_its_place(tmp_path):
    series = read(tmp_path, "t,v\n1,5\n2,\n3,n/a\n4,9\n")
    np.testing.assert_array_equal(series, [5, np.nan, np.nan, 9])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("t;v\n1;1.234\n2;2.500\n", "line 2: '1.234' is ambiguous"),
        ("Wert\n1,5\n2,25\n", "decimal comma, or two columns"),
        ("day,v\n2024-01-01,1,5\n2024-01-02,2,25\n", "more cells than the header"),
        ("day,v\n2024-01-01,1,5\n2024-01-02,2\n2024-01-03,4\n", "more cells than the header"),
        ("t;v\n1;about 4\n2;5\n3;7\n", "line 2: 'about 4' is not a number"),
        ("t;v\n1;4,5\n2;5,5\n3;7.5\n", "line 4: '7.5' is not a number like the rest"),
        ("a,b\n1.5,7\n2.5,3\n", "several series. Choose with --column: 'a', 'b'"),
        ("day,v\n2024-01-05,1\n2024-01-01,5\n2024-01-09,3\n", "not in the order of 'day'"),
    ],
)
def test_forecast_says_what_is_ambiguous(tmp_path, text, words):
    with pytest.raises(ValueError, match=words):
        read(tmp_path, text)
