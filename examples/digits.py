"""Classify scikit-learn's 8x8 digits with a small CNN, randomised rectifiers and weight decay.

python examples/digits.py [--epochs N] [--plot history.png] [--checkpoint FOLDER]
mpiexec -n 2 python examples/digits.py
"""

import argparse

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from odin import backend as K, nnet as N, training as T

BATCH_SIZE = 32


def rectify(x):
    return N.randrectify(x, lower=0.1, upper=0.3, shared_axes="channels")


def make_model():
    """Images (batch, 8, 8, 1) to logits (batch, 10)."""
    return N.Sequence(
        [
            *(N.Conv(16, (3, 3), pad="same"), rectify),
            *(N.Conv(32, (3, 3), pad="same"), rectify),
            *(N.Pool((2, 2)), N.Flatten(), N.Dropout(0.3), N.Dense(10)),
        ]
    )


def with_weight_decay(graph):
    """Add a penalty on every weight. A filter is a `WEIGHT` too, and a bias is not."""
    penalty = sum(K.sum(K.square(weight)) for weight in graph.find(roles=N.roles.WEIGHT))
    return N.ComputationGraph(graph.outputs[0] + 1e-4 * penalty)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=15, help="(default: 15)")
    parser.add_argument("--plot", help="an image file for the learning curves")
    parser.add_argument("--checkpoint", help="a folder to save in, and to resume from")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    options = parser.parse_args(arguments)
    if options.epochs < 1:
        parser.error(f"--epochs must be 1 or more, got {options.epochs}")

    digits = load_digits()
    x, held_x, y, held_y = train_test_split(
        digits.images[..., None] / 16, digits.target, test_size=0.25, random_state=0
    )
    K.set_seed(options.seed)
    rate = T.schedules.cosine(1e-2, options.epochs * -(-len(x) // BATCH_SIZE))
    trainer = T.Trainer(
        make_model(),
        N.losses.cross_entropy,
        T.Adam(rate),
        metrics=[N.losses.accuracy],
        transform=with_weight_decay,
    )
    history = trainer.fit(
        x,
        y,
        epochs=options.epochs,
        batch_size=BATCH_SIZE,
        validation=(held_x, held_y),
        checkpoint=options.checkpoint,
    )
    accuracy = history["val_accuracy"][-1]
    if trainer.rank == 0:
        print(f"accuracy on {len(held_x)} held-out images: {accuracy:.1%}")
        if options.plot:
            history.plot(options.plot)
    return accuracy


if __name__ == "__main__":
    main()
