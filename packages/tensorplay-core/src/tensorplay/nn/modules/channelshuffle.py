"""Mixing groups of channels."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.nn import functional as F
from tensorplay.nn.modules._settings import settings
from tensorplay.nn.modules.module import Module
from tensorplay.nn.modules.utils import _repeated

__all__ = ['ChannelShuffle']


class ChannelShuffle(Module):
    """Splits the channels into `groups` runs, and interleaves the runs."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, input: Tensor) -> Tensor:
        return F.channel_shuffle(input, self.groups)

    def extra_repr(self) -> str:
        return settings(self, 'groups')
