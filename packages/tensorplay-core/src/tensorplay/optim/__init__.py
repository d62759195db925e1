"""Optimizers."""

from tensorplay.optim.adam import Adam
from tensorplay.optim.adamw import AdamW
from tensorplay.optim.optimizer import Optimizer
from tensorplay.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]
