"""Read strings of handwritten digits with convolutions, a bidirectional GRU and CTC.

python examples/digit_strings.py [--epochs N] [--checkpoint FOLDER]

A string is some of scikit-learn's 8x8 digits side by side, with gaps of any width. Its columns are
the frames, and nothing tells the model where a digit starts.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from odin import backend as K, nnet as N, training as T

BATCH_SIZE, BLANK = 32, 10


def make_strings(images, digits, count, rng):
    """`count` pictures (columns, 8) of two to seven digits, and the digits of each."""
    picks = [rng.integers(len(images), size=length) for length in rng.integers(2, 8, count)]
    pictures = [
        np.concatenate([np.pad(images[i].T, [(0, rng.integers(3)), (0, 0)]) for i in row])
        for row in picks
    ]
    return pictures, [digits[row] for row in picks]


def make_model():
    """Pictures (batch, columns, 8) to logits (batch, columns / 2, 11)."""
    return N.Sequence(
        [
            N.Conv(48, 3, pad="same", activation="relu"),
            N.Conv(64, 5, strides=2, pad="same", activation="relu"),
            N.Bidirectional(N.GRU(32)),
            N.Dense(BLANK + 1),
        ]
    )


def ctc(output, target, mask=None, target_mask=None):
    return N.losses.ctc(output, target, mask, target_mask, blank=BLANK)


def edits(a, b):
    """The fewest insertions, deletions and replacements that turn `a` into `b`."""
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def digit_accuracy(output, target, mask, target_mask):
    """One minus the edits for each true digit."""
    rows = zip(N.ctc_decode(output, mask, blank=BLANK), target, target_mask, strict=True)
    return 1 - sum(edits(read, true[real]) for read, true, real in rows) / target_mask.sum()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=8, help="(default: 8)")
    parser.add_argument("--checkpoint", help="a folder to save in, and to resume from")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    options = parser.parse_args(arguments)
    if options.epochs < 1:
        parser.error(f"--epochs must be 1 or more, got {options.epochs}")

    data, rng = load_digits(), np.random.default_rng(options.seed)
    images, held_images, digits, held_digits = train_test_split(
        data.images / 16, data.target, test_size=0.25, random_state=0
    )
    x, y = make_strings(images, digits, 2000, rng)
    held_x, held_y = make_strings(held_images, held_digits, 400, rng)
    K.set_seed(options.seed)
    rate = T.schedules.cosine(1e-2, options.epochs * -(-len(x) // BATCH_SIZE))
    trainer = T.Trainer(make_model(), ctc, T.Adam(rate, clip_norm=5), T.EpochMetric(digit_accuracy))
    history = trainer.fit(
        x, y, options.epochs, BATCH_SIZE, validation=(held_x, held_y), checkpoint=options.checkpoint
    )
    accuracy = history["val_digit_accuracy"][-1]
    if trainer.rank == 0:
        readings = N.ctc_decode(trainer.predict(held_x[:5]), beam=8, blank=BLANK)
        for true, read in zip(held_y, readings, strict=False):
            print(f"{''.join(map(str, true)):>8} read as {''.join(map(str, read))}")
        print(f"digits right in {len(held_x)} strings of held-out images: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
