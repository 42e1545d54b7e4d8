"""Learn to rewrite dates of several spellings in ISO form, and draw where the decoder looks.

    python examples/seq2seq.py [--epochs N] [--picture attention.png]

The picture needs matplotlib: pip install "odin-nn[plot]".
"""

import argparse
import datetime
import importlib.util
import string
import time
from pathlib import Path

import numpy as np

from odin import backend as K, nnet as N, training as T

SPELLINGS = [
    "{day} {date:%B %Y}",
    "{date:%B} {day}, {date:%Y}",
    "{date:%A}, {day} {date:%b %Y}",
    "{date:%a %b} {day} {date:%Y}",
    "{date:%d.%m.%Y}",
    "{date.month}/{day}/{date:%Y}",
]
SOURCE = " ,./" + string.digits + string.ascii_lowercase
TARGET = "^$-" + string.digits  # Seq2Seq's default `start` and `end` come first
FIRST, LAST = datetime.date(1930, 1, 1).toordinal(), datetime.date(2039, 12, 31).toordinal()


def make_dates(count, rng):
    """`count` different dates, as pairs of a random spelling and the ISO form."""
    dates = map(datetime.date.fromordinal, FIRST + rng.permutation(LAST - FIRST + 1)[:count])
    return [(rng.choice(SPELLINGS).format(date=d, day=d.day).lower(), str(d)) for d in dates]


def encode(pairs):
    """The ids of the spellings, and those of the ISO forms followed by the end token."""
    sources = [np.array([SOURCE.index(c) for c in text]) for text, _ in pairs]
    return sources, np.array([[TARGET.index(c) for c in iso + "$"] for _, iso in pairs])


def translate(model, sources, beam):
    """The model's text for each source, and its attention (batch, output, source)."""
    lengths = np.array([len(ids) for ids in sources])
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(mask.shape, int)
    padded[mask] = np.concatenate(sources)
    tokens, _, _, attention = model.decode(padded, mask, max_length=12, beam=beam)
    return ["".join(TARGET[i] for i in row).rstrip("$") for row in tokens], attention


def draw(path, texts, answers, attention):
    """Save one panel for each text: a row for each character written, a column for each read."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 6.5), layout="constrained")
    panels = figure.subplots(2, 2).flat
    for panel, text, answer, weights in zip(panels, texts, answers, attention, strict=False):
        image = panel.imshow(weights[: len(answer), : len(text)], cmap="Blues", vmin=0, vmax=1)
        panel.set_xticks(range(len(text)), text)
        panel.set_yticks(range(len(answer)), answer)
        panel.set(title=f"{text}  →  {answer}", xlabel="read", ylabel="written")
    figure.colorbar(image, ax=figure.axes, label="attention weight", shrink=0.6)
    figure.savefig(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=2, help="(default: 2)")
    parser.add_argument("--dates", type=int, default=12000, help="to train on (default: 12000)")
    parser.add_argument("--beam", type=int, default=3, help="1 is greedy (default: 3)")
    parser.add_argument("--picture", type=Path, default="attention.png", help="where to save it")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    options = parser.parse_args(arguments)
    held_out, most = 1000, LAST - FIRST - 999
    if min(options.epochs, options.beam, options.dates) < 1 or options.dates > most:
        parser.error(f"--epochs and --beam must be at least 1, and --dates from 1 to {most}")
    if not options.picture.parent.is_dir():
        parser.error(f"the folder {options.picture.parent} does not exist")
    if importlib.util.find_spec("matplotlib") is None:
        parser.error('the picture needs matplotlib: pip install "odin-nn[plot]"')

    K.set_seed(options.seed)
    pairs = make_dates(held_out + options.dates, np.random.default_rng(options.seed))
    unseen, (sources, targets) = pairs[:held_out], encode(pairs[held_out:])
    model, start = N.Seq2Seq(len(SOURCE), len(TARGET), units=48), time.perf_counter()
    trainer = T.Trainer(model, N.losses.cross_entropy, T.Adam(5e-3, clip_norm=1))
    trainer.fit((sources, targets), targets, epochs=options.epochs, batch_size=64)

    answers, attention = translate(model, encode(unseen)[0], options.beam)
    exact = np.mean([answer == iso for answer, (_, iso) in zip(answers, unseen, strict=True)])
    texts = [text for text, _ in unseen]
    for text, answer in zip(texts[:8], answers, strict=False):
        print(f"{text:>26}  ->  {answer}")
    seconds = time.perf_counter() - start
    print(f"{exact:.1%} of {held_out} held-out dates are exact, after {seconds:.0f} s")
    draw(options.picture, texts, answers, attention)
    print(f"attention saved to {options.picture}")
    return exact


if __name__ == "__main__":
    main()
