"""Damaged versions of a file, for the tests of loading."""

import numpy as np


def damaged_copies(content, count):
    """`content` cut short, with a bit flipped, with bytes overwritten, or with some inserted."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        at, junk = int(rng.integers(len(content))), rng.bytes(rng.integers(1, 9))
        flipped = bytes([content[at] ^ 1 << int(rng.integers(8))])
        before, after = content[:at], content[at:]
        yield (
            before
            + [b"", flipped + after[1:], junk + after[len(junk) :], junk + after][rng.integers(4)]
        )
