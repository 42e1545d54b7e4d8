"""Optimizers, schedules, and `Trainer` with its callbacks."""

from odin import _released
from odin.training import schedules
from odin.training.data.series import windows
from odin.training.optimizers.base import Optimizer
from odin.training.optimizers.custom import universal
from odin.training.optimizers.rules import SGD, Adadelta, Adagrad, Adam, AdamW, RMSProp
from odin.training.run.callbacks import Callback, CSVLogger, EarlyStopping, Run
from odin.training.run.history import History
from odin.training.trainer import Trainer

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "CSVLogger",
    "Callback",
    "EarlyStopping",
    "History",
    "Optimizer",
    "RMSProp",
    "Run",
    "Trainer",
    "schedules",
    "universal",
    "windows",
]

_released.publish(__name__)
