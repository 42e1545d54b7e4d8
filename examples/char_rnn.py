"""Train a character language model whose LSTM is a plain Python step, then sample from it.

    python examples/char_rnn.py [TEXT_FILE] [--steps N]

Without a file it learns from the language reference that ships with Python.
"""

import argparse
import sys
import time
import unicodedata

import numpy as np

from odin import backend as K, config, nnet as N, training as T
from odin.utils.files import read_text

HELD_OUT = 0.1


class CharModel(N.Layer):
    """Character ids (batch, time) to logits of the next character (batch, time, vocabulary)."""

    def __init__(self, vocabulary, embedding=64, units=256):
        super().__init__()
        self.vocabulary, self.embedding, self.units = vocabulary, embedding, units
        self.embed = N.Embedding(vocabulary, embedding, W_init=lambda s: N.init.normal(s, std=1))
        self.readout = N.Dense(vocabulary)

    def build(self, shape):
        gates, glorot = 4 * self.units, N.init.glorot_uniform
        self.W = self.parameter("W", (self.embedding, gates), glorot, N.roles.WEIGHT)
        self.U = self.parameter("U", (self.units, gates), glorot, N.roles.WEIGHT)
        self.b = self.parameter("b", (gates,), N.init.zeros, N.roles.BIAS)

    @N.rnn_decorator(sequences="x", states=["h", "c"])
    def step(self, x, h, c):
        i, f, g, o = K.split(x @ self.W + h @ self.U + self.b, 4, axis=-1)
        c = K.sigmoid(f) * c + K.sigmoid(i) * K.tanh(g)
        return K.sigmoid(o) * K.tanh(c), c

    def call(self, ids):
        start = K.zeros((self.units,))
        h, _ = self.step(self.embed(ids), h=start, c=start, repeat_states=True)
        return self.readout(h)


def sample(model, prompt, length, temperature):
    """Continue the ids in `prompt` by `length` more, running the same step one id at a time."""

    @K.signature(ids=((1,), "int64"), h=(1, model.units), c=(1, model.units))
    def advance(ids, h, c):
        h, c = model.step(model.embed(ids), h=h, c=c, iterate=False)
        return K.random_categorical(model.readout(h) / temperature), h, c

    ids, h, c = list(prompt), np.zeros((1, model.units)), np.zeros((1, model.units))
    for position in range(len(prompt) + length - 1):
        drawn, h, c = advance([ids[position]], h, c)
        if position + 1 == len(ids):
            ids.append(int(drawn[0]))
    return ids


def load_text(path=None):
    """The text of a file in any usual encoding; by default, Python's language reference."""
    if path is not None:
        return unicodedata.normalize("NFC", read_text(path))
    from pydoc_data.topics import topics

    return "\n".join(dict.fromkeys(topics.values()))


def encode(text):
    """The distinct characters of `text` in order, and the index of each character among them."""
    points, ids = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    return "".join(map(chr, points)), ids


class RandomPieces:
    """`steps` batches of pieces of `ids`, each with the same piece one character later."""

    def __init__(self, ids, steps, batch_size, length, seed=0):
        self.pieces = np.lib.stride_tricks.sliding_window_view(ids, length + 1)
        self.steps, self.batch_size, self.seed = steps, batch_size, seed

    def __len__(self):
        return self.steps

    def __iter__(self):
        rng = np.random.default_rng(self.seed)
        for _ in range(self.steps):
            batch = self.pieces[rng.integers(len(self.pieces), size=self.batch_size)]
            yield batch[:, :-1], batch[:, 1:]


def consecutive_pieces(ids, length):
    """`ids` cut into inputs and targets of `length`, or of fewer if there are not so many."""
    length = min(length, len(ids) - 1)
    end = (len(ids) - 1) // length * length
    return ids[:end].reshape(-1, length), ids[1 : end + 1].reshape(-1, length)


def positive(kind):
    def parse(text):
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"must be above 0, got {text}")
        return kind(text)

    parse.__name__ = kind.__name__
    return parse


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", nargs="?", help="a text file (default: Python's reference)")
    for name, default, meaning in [
        ("steps", 700, "training steps"),
        ("embedding", 64, "size of a character's vector"),
        ("units", 256, "size of the LSTM"),
        ("batch-size", 32, "pieces of text in a step"),
        ("length", 100, "characters in a piece"),
        ("lr", 3e-3, "Adam's learning rate"),
        ("sample", 600, "characters to generate"),
        ("temperature", 0.5, "how freely to sample"),
    ]:
        help_text = f"{meaning} (default: {default})"
        parser.add_argument(
            f"--{name}", type=positive(type(default)), default=default, help=help_text
        )
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    options = parser.parse_args(arguments)

    try:
        text = load_text(options.text)
    except OSError as error:
        parser.exit(1, f"error: cannot read {options.text}: {error.strerror}\n")
    except ValueError as error:
        parser.exit(1, f"error: {error}\n")
    if len(text) < 20 or not text.strip():
        found = f"has only {len(text)} characters" if text.strip() else "is empty"
        parser.exit(1, f"error: {options.text} {found}; give a text of at least 20 characters\n")
    characters, ids = encode(text)
    split = round(len(ids) * (1 - HELD_OUT))
    print(f"{len(ids):,} characters, {len(characters)} distinct; engine: {config.get('backend')}")

    K.set_seed(options.seed)
    model = CharModel(len(characters), options.embedding, options.units)
    trainer = T.Trainer(model, N.losses.cross_entropy, T.Adam(options.lr, clip_norm=5))
    length, start = min(options.length, split - 1), time.perf_counter()
    history = trainer.fit(
        RandomPieces(ids[:split], options.steps, options.batch_size, length, options.seed),
        validation=consecutive_pieces(ids[split:], length),
    )
    loss, seconds = history["val_loss"][-1], time.perf_counter() - start
    print(f"validation loss {loss:.3f} after {options.steps} steps, in {seconds:.0f} s\n")

    drawn = sample(model, ids[:20], options.sample, options.temperature)
    print("".join(characters[i] for i in drawn))
    return loss


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # The text may hold what the terminal cannot show.
    main()
