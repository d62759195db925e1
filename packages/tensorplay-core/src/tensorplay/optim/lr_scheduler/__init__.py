"""Schedules for the learning rate. Call a scheduler's `step` after the optimizer's."""

from tensorplay.optim.lr_scheduler._base import (
    EPOCH_DEPRECATION_WARNING as EPOCH_DEPRECATION_WARNING,
)
from tensorplay.optim.lr_scheduler._base import LRScheduler
from tensorplay.optim.lr_scheduler._base import _enable_get_lr_call as _enable_get_lr_call
from tensorplay.optim.lr_scheduler._base import _format_param as _format_param
from tensorplay.optim.lr_scheduler._base import _LRScheduler as _LRScheduler
from tensorplay.optim.lr_scheduler._base import (
    _warn_get_lr_called_within_step as _warn_get_lr_called_within_step,
)
from tensorplay.optim.lr_scheduler._combined import ChainedScheduler, SequentialLR
from tensorplay.optim.lr_scheduler._cycles import CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR
from tensorplay.optim.lr_scheduler._decay import (
    ConstantLR,
    CosineAnnealingLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiplicativeLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)
from tensorplay.optim.lr_scheduler._plateau import ReduceLROnPlateau
from tensorplay.optim.optimizer import Optimizer as Optimizer

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "MultiplicativeLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]
