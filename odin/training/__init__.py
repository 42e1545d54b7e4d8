"""Optimizers, schedules, and `Trainer` with its callbacks."""

from odin import _released
from odin.training import schedules
from odin.training.callbacks import Callback, CSVLogger, EarlyStopping, Run
from odin.training.custom import universal
from odin.training.history import History
from odin.training.optimizer import Optimizer
from odin.training.rules import SGD, Adadelta, Adagrad, Adam, AdamW, RMSProp
from odin.training.series import windows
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
