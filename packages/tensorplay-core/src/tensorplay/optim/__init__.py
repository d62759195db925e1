"""Optimizers, schedules for their learning rates, and averaging of weights."""

from typing import TYPE_CHECKING

# First, so that a thread importing nn at the same time is waited for: asking for one of its
# submodules instead would take the import locks in the opposite order.
import tensorplay.nn as _nn
from tensorplay._lazy import submodules_of
from tensorplay.optim import _functional as _functional
from tensorplay.optim._adafactor import Adafactor
from tensorplay.optim._muon import Muon
from tensorplay.optim._stateless import swap_in_optimizer_params_and_state
from tensorplay.optim.adadelta import Adadelta
from tensorplay.optim.adagrad import Adagrad
from tensorplay.optim.adam import Adam
from tensorplay.optim.adamax import Adamax
from tensorplay.optim.adamw import AdamW
from tensorplay.optim.asgd import ASGD
from tensorplay.optim.lbfgs import LBFGS
from tensorplay.optim.nadam import NAdam
from tensorplay.optim.optimizer import Optimizer
from tensorplay.optim.radam import RAdam
from tensorplay.optim.rmsprop import RMSprop
from tensorplay.optim.rprop import Rprop
from tensorplay.optim.sgd import SGD
from tensorplay.optim.sparse_adam import SparseAdam

if TYPE_CHECKING:
    from tensorplay.optim import lr_scheduler, swa_utils

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
    "lr_scheduler",
    "swa_utils",
    "swap_in_optimizer_params_and_state",
]

__getattr__ = submodules_of(__name__)
