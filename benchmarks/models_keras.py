"""The image model's whole step on TensorFlow and on JAX, beside Keras on the same engine."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeAlias

import numpy as np

from benchmarks.models import RATE, prepare
from benchmarks.timing import assert_agree, in_turns, row
from odin import nnet as N

Step: TypeAlias = Callable[[], np.ndarray]


def _translated(layers: list[Any], shape: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """A Keras model with the weights of `layers`, its optimizer and its loss."""
    import keras

    kinds: dict[type, Callable[[Any], tuple[Any, list[Any]]]] = {
        N.Conv: lambda x: (keras.layers.Conv2D(x.filters, x.size, padding=x.pad), [x.W, x.b]),
        N.BatchNorm: lambda x: (
            keras.layers.BatchNormalization(momentum=x.momentum, epsilon=x.epsilon),
            [x.gamma, x.beta, x.mean, x.stdev],  # a variance of 1 is a deviation of 1
        ),
        N.Pool: lambda x: (keras.layers.MaxPooling2D(x.size), []),
        N.Flatten: lambda x: (keras.layers.Flatten(), []),
        N.Dense: lambda x: (keras.layers.Dense(x.W.shape[1]), [x.W, x.b]),
    }
    pairs = [
        kinds[type(x)](x) if isinstance(x, N.Layer) else (keras.layers.Activation(x.__name__), [])
        for x in layers
    ]
    model = keras.Sequential([keras.Input(shape[1:]), *(layer for layer, _ in pairs)])
    model.set_weights([w.get_value() for _, weights in pairs for w in weights])
    optimizer = keras.optimizers.Adam(RATE, epsilon=1e-8)
    optimizer.build(model.trainable_variables)
    return model, optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def _on_tensorflow(layers: list[Any], x: np.ndarray, y: np.ndarray) -> dict[str, Step]:
    import tensorflow as tf

    def compiled(jit: bool) -> Step:
        model, optimizer, loss_of = _translated(layers, x.shape)

        @tf.function(jit_compile=jit)
        def step(x: Any, y: Any) -> Any:
            with tf.GradientTape() as tape:
                loss = loss_of(y, model(x, training=True))
            weights = model.trainable_variables
            optimizer.apply(tape.gradient(loss, weights), weights)
            return loss

        return lambda: step(x, y).numpy()

    return {"Keras": compiled(False), "Keras with XLA": compiled(True)}


def _on_jax(layers: list[Any], x: np.ndarray, y: np.ndarray) -> dict[str, Step]:
    import jax

    model, optimizer, loss_of = _translated(layers, x.shape)

    def forward(weights: Any, statistics: Any, x: Any, y: Any) -> tuple[Any, Any]:
        logits, statistics = model.stateless_call(weights, statistics, x, training=True)
        return loss_of(y, logits), statistics

    def update(state: Any, x: Any, y: Any) -> tuple[Any, Any]:
        weights, statistics, moments = state
        differentiate = jax.value_and_grad(forward, has_aux=True)
        (loss, statistics), gradients = differentiate(weights, statistics, x, y)
        weights, moments = optimizer.stateless_apply(moments, gradients, weights)
        return loss, (weights, statistics, moments)

    jitted = jax.jit(update, donate_argnums=0)
    groups = model.trainable_variables, model.non_trainable_variables, optimizer.variables
    state = tuple([variable.value for variable in group] for group in groups)

    def step() -> np.ndarray:
        nonlocal state
        loss, state = jax.block_until_ready(jitted(state, x, y))
        return np.asarray(loss)

    return {"Keras": step}


PEERS = {"tensorflow": _on_tensorflow, "jax": _on_jax}


def _compare(engine: str) -> dict:
    os.environ["KERAS_BACKEND"] = engine
    layers, ours, x, y = prepare("images", backend=engine)
    peers = PEERS[engine](layers, x, y)
    for _ in range(3):
        loss = ours()
        for name, theirs in peers.items():
            assert_agree([loss], [theirs()], f"the loss of {name} on {engine}")
    own, *others = in_turns({"ODIN": ours} | peers, 11).values()
    return row(f"images on {engine}, whole step", 1e3 * own, "Keras", 1e3 * min(others), "ms")


def measure() -> Iterator[dict]:
    """One row for each engine. Keras takes its engine on import, so each has its own process."""
    for engine in PEERS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield pool.submit(_compare, engine).result()
