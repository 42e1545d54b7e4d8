"""Export the character model of char_rnn.py, then generate text from the file alone.

    python examples/deploy.py [TEXT_FILE] [--steps N] [--output MODEL_FILE]
    python examples/deploy.py --model MODEL_FILE [--prompt TEXT]

The second form needs nothing but ODIN and the file.
"""

import argparse

import numpy as np

from odin import deploy


def train_and_export(path, text_file, steps, units):
    """Train the model, and export it with its states and its alphabet."""
    import char_rnn

    from odin import backend as K, nnet as N, training as T

    text = char_rnn.load_text(text_file)
    if len(text) < 20:
        raise ValueError(f"{text_file} has only {len(text)} characters; give at least 20")
    characters, ids = char_rnn.encode(text)
    K.set_seed(0)
    model = char_rnn.CharModel(len(characters), units=units)
    trainer = T.Trainer(model, N.losses.cross_entropy, T.Adam(3e-3, clip_norm=5))
    trainer.fit(char_rnn.RandomPieces(ids, steps, batch_size=32, length=min(100, len(ids) - 1)))

    tokens = K.placeholder((None, None), "int64")
    h, c = K.placeholder((None, units)), K.placeholder((None, units))
    run = model.step(model.embed(tokens), h=h, c=c)
    deploy.export(
        path,
        inputs={"ids": tokens, "h": h, "c": c},
        outputs={"logits": model.readout(run[0]), "next_h": run.final[0], "next_c": run.final[1]},
        states={"h": "next_h", "c": "next_c"},
        metadata={"characters": characters, "prompt": text[:20]},
    )


def generate(path, prompt, length, temperature=0.5):
    """Continue `prompt` (by default, the one in the file) by `length` characters."""
    model = deploy.Model(path)
    characters, text = model.metadata["characters"], prompt or model.metadata["prompt"]
    if unknown := set(text) - set(characters):
        raise ValueError(f"the model has never seen the characters {sorted(unknown)}")
    stream, rng = model.stream(), np.random.default_rng(0)
    ids = [characters.index(character) for character in text]
    for _ in range(length):
        logits = stream(ids=[ids])["logits"][0, -1]
        ids = [np.argmax(logits / temperature + rng.gumbel(size=len(logits)))]
        text += characters[ids[0]]
    return text


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    source = parser.add_mutually_exclusive_group()
    source.add_argument("text", nargs="?", help="a text to learn (default: Python's reference)")
    source.add_argument("--model", help="generate from this file, without training")
    parser.add_argument("--output", default="char_rnn.safetensors", help="(default: %(default)s)")
    parser.add_argument("--steps", type=int, default=400, help="training steps (default: 400)")
    parser.add_argument("--units", type=int, default=256, help="size of the LSTM (default: 256)")
    parser.add_argument("--prompt", help="the start of the generated text")
    parser.add_argument("--sample", type=int, default=600, help="characters (default: 600)")
    options = parser.parse_args(arguments)
    path = options.model or options.output
    try:
        if options.model is None:
            train_and_export(path, options.text, options.steps, options.units)
        print(deploy.describe_file(path), end="\n\n")
        print(generate(path, options.prompt, options.sample))
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
