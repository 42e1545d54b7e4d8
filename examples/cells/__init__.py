"""A gallery of cells, one to a file. Each runs as `N.RNN(cell)(x, mask=..., reset=...)`."""

from collections.abc import Callable
from typing import NamedTuple

from examples.cells.adaptive import AdaptiveCell
from examples.cells.biquad import BiquadCell
from examples.cells.cfc import CfCCell
from examples.cells.conv_lstm import ConvLSTMCell
from examples.cells.deltanet import DeltaNetCell
from examples.cells.kalman import KalmanCell
from examples.cells.liquid import LiquidCell
from examples.cells.lru import LRUCell
from examples.cells.mlstm import MLSTMCell
from examples.cells.ntm import NTMCell
from examples.cells.slstm import SLSTMCell
from examples.cells.spiking import SpikingCell
from examples.cells.stack import StackCell
from odin import nnet as N


class Example(NamedTuple):
    """`make()` gives a new small cell, for an input of shape `(batch, time, *features)`."""

    make: Callable[[], N.Cell]
    features: tuple[int, ...]


GALLERY = {
    "liquid": Example(lambda: LiquidCell(5), (3,)),
    "adaptive": Example(lambda: AdaptiveCell(5, max_steps=4), (3,)),
    "kalman": Example(lambda: KalmanCell(5), (3,)),
    "biquad": Example(BiquadCell, (1,)),
    "slstm": Example(lambda: SLSTMCell(2, 5), (3,)),
    "mlstm": Example(lambda: MLSTMCell(2, 5), (3,)),
    "deltanet": Example(lambda: DeltaNetCell(2, 5), (3,)),
    "lru": Example(lambda: LRUCell(5), (3,)),
    "conv_lstm": Example(lambda: ConvLSTMCell(3), (4, 5, 2)),
    "stack": Example(lambda: StackCell(5, slots=4), (3,)),
    "spiking": Example(lambda: SpikingCell(5), (3,)),
    "cfc": Example(lambda: CfCCell(5, backbone=6), (3,)),
    "ntm": Example(lambda: NTMCell(5, slots=6, width=4), (3,)),
}
