"""The example that reads strings of digits."""

from examples import digit_strings


def test_it_reads_90_percent_of_the_digits():
    assert digit_strings.main(["--epochs", "4"]) >= 0.9


def test_edits():
    pairs = [("kitten", "sitting"), ("", "12"), ("12", ""), ("123", "13")]
    assert [digit_strings.edits(*pair) for pair in pairs] == [3, 2, 2, 1]
