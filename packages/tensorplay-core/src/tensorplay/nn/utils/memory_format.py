"""Changing the memory format of convolution weights alone, which their outputs then follow."""

from __future__ import annotations

from typing import Any, TypeVar

from tensorplay.nn.modules import conv
from tensorplay.nn.modules.module import Module

__all__ = ["convert_conv2d_weight_memory_format", "convert_conv3d_weight_memory_format"]

_M = TypeVar("_M", bound=Module)


def _convert(module: _M, memory_format: Any, *kinds: type[Module]) -> _M:
    for layer in module.modules():
        if isinstance(layer, kinds):
            layer.weight.data = layer.weight.detach().clone(memory_format=memory_format)
    return module


def convert_conv2d_weight_memory_format(module: _M, memory_format: Any) -> _M:
    """Lay out the weight of each 2D convolution of the tree in `memory_format`."""
    return _convert(module, memory_format, conv.Conv2d, conv.ConvTranspose2d)


def convert_conv3d_weight_memory_format(module: _M, memory_format: Any) -> _M:
    """Lay out the weight of each 3D convolution of the tree in `memory_format`."""
    return _convert(module, memory_format, conv.Conv3d, conv.ConvTranspose3d)
