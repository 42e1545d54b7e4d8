"""`N`: the recurrent decorator, layers, cells, activations, losses, roles and graph queries."""

import sys

from odin import _moved, backend
from odin.backend.gpu.cudnn import cudnn_available, cudnn_version
from odin.graph.query import ComputationGraph, add_auxiliary
from odin.graph.rewrites import apply_dropout, apply_noise, collect_parameters
from odin.graph.roles import add_role, get_roles, has_roles, remove_role
from odin.nnet import init, losses, roles
from odin.nnet.activations import (
    antirectify,
    dropout,
    elu,
    gelu,
    hard_sigmoid,
    randrectify,
    silu,
    softsign,
)
from odin.nnet.cells.attention import AttentionWrapper
from odin.nnet.cells.base import Cell
from odin.nnet.cells.builtin import GRUCell, LSTMCell, RNNCell
from odin.nnet.cells.wrappers import (
    DeviceWrapper,
    DropoutWrapper,
    EmbeddingWrapper,
    MultiRNNCell,
    OutputProjectionWrapper,
    ResidualWrapper,
)
from odin.nnet.core import configs
from odin.nnet.core.layer import Layer
from odin.nnet.ctc import ctc_decode
from odin.nnet.layers.attention import MultiHeadAttention
from odin.nnet.layers.basic import (
    Dense,
    Dropout,
    Embedding,
    Flatten,
    Noise,
    ParametricRectifier,
    RandomizedRectifier,
    Reshape,
)
from odin.nnet.layers.containers import Merge, Sequence
from odin.nnet.layers.convolution import Conv, ConvTranspose, GlobalPool, Pool
from odin.nnet.layers.crf import CRF
from odin.nnet.layers.normalization import BatchNorm, LayerNorm
from odin.nnet.layers.recurrent import GRU, LSTM, RNN, Bidirectional
from odin.nnet.layers.seq2seq import Seq2Seq
from odin.nnet.layers.spectral import STFT, InverseSTFT
from odin.nnet.loops.decorator import rnn_decorator

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "RNN",
    "STFT",
    "AttentionWrapper",
    "BatchNorm",
    "Bidirectional",
    "Cell",
    "ComputationGraph",
    "Conv",
    "ConvTranspose",
    "Dense",
    "DeviceWrapper",
    "Dropout",
    "DropoutWrapper",
    "Embedding",
    "EmbeddingWrapper",
    "Flatten",
    "GRUCell",
    "GlobalPool",
    "InverseSTFT",
    "LSTMCell",
    "Layer",
    "LayerNorm",
    "Merge",
    "MultiHeadAttention",
    "MultiRNNCell",
    "Noise",
    "OutputProjectionWrapper",
    "ParametricRectifier",
    "Pool",
    "RNNCell",
    "RandomizedRectifier",
    "Reshape",
    "ResidualWrapper",
    "Seq2Seq",
    "Sequence",
    "add_auxiliary",
    "add_role",
    "antirectify",
    "apply_dropout",
    "apply_noise",
    "collect_parameters",
    "ctc_decode",
    "cudnn_available",
    "cudnn_version",
    "dropout",
    "elu",
    "gelu",
    "get_roles",
    "hard_sigmoid",
    "has_roles",
    "init",
    "losses",
    "randrectify",
    "remove_role",
    "rnn_decorator",
    "roles",
    "silu",
    "softsign",
]

_moved.keep_names(__name__)
for _module in (backend, init, sys.modules[__name__]):
    configs.register(_module)
