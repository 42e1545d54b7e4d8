"""The two ways in which an imported model runs, each by itself."""

import copy

import numpy as np
import tensorflow as tf

from odin import deploy
from odin.deploy.imported import ImportedProgram
from odin.frontends.specs import Spec
from odin.frontends.tensorflow.calling import compile_model
from odin.frontends.tensorflow.graph import Node


def imported(function, *arrays, free=True):
    """`function` as a model of inputs x0, x1, ..., and `arrays` under those names."""
    shapes = [[None] * a.ndim if free else a.shape for a in arrays]
    specs = [tf.TensorSpec(shapes[i], a.dtype, f"x{i}") for i, a in enumerate(arrays)]
    model = deploy.from_tensorflow(tf.function(function, autograph=False), specs)
    return model, {spec.name: array for spec, array in zip(specs, arrays, strict=True)}


def interpreted(model, inputs):
    """The results of the interpreter."""
    program = model._program
    run = compile_model(program.graph, program.inputs, program.outputs.values())
    return run([inputs[name] for name in program.inputs])


def translated(model):
    """The translation of `model`, with no interpreter behind it."""
    translation = model._program.translation
    assert not isinstance(translation, str), translation
    return deploy.Model._from_program(translation)


def variant(model, inputs, constants=(), free=False):
    """`model` with the inputs named in `constants` fixed, and the inputs that remain.

    With `free`, their axes are free, but for those of size 1.
    """
    program, specs = model._program, {}
    graph = copy.copy(program.graph)
    graph.inputs = []
    for (name, spec), tensor in zip(program.inputs.items(), program.graph.inputs, strict=True):
        if name in constants:
            node = Node(tensor, "Const", [], [spec.dtype], {"value": np.array(inputs[name])})
            graph.nodes = [node, *graph.nodes]
        else:
            graph.inputs.append(tensor)
            shape = tuple(None if free and n != 1 else n for n in inputs[name].shape)
            specs[name] = Spec(shape, spec.dtype)
    changed = ImportedProgram(graph, specs, list(program.outputs), program.weights)
    return deploy.Model._from_program(changed), {name: inputs[name] for name in specs}
