"""Keras 3 layers, on whichever backend Keras runs."""

from __future__ import annotations

import functools
import math
from typing import Any

import keras
from keras import layers

from tensorplay_interop._porting import model as m
from tensorplay_interop._porting.report import refusal
from tensorplay_interop._porting.steps import SWAP, Reshape, kernel_to_back


def _in_any_rank(name: str) -> Any:
    names = (name.format(rank) for rank in (1, 2, 3))
    return tuple(getattr(layers, name) for name in names if hasattr(layers, name))


_CONV, _TRANSPOSED = _in_any_rank("Conv{}D"), _in_any_rank("Conv{}DTranspose")
_DEPTHWISE, _SEPARABLE = _in_any_rank("DepthwiseConv{}D"), _in_any_rank("SeparableConv{}D")


class KerasModel(m.Model):
    family = "keras"

    def __init__(self, root: Any) -> None:
        super().__init__()
        self.root, self.backend = root, keras.backend.backend()
        if not root.built and not root.weights:
            raise refusal([f"the Keras model {root.name!r} is not built; call it once first"])
        self._visit("", root, set())

    def _visit(self, path: str, layer: Any, seen: set[int]) -> None:
        seen.add(id(layer))
        children = layer._flatten_layers(include_self=False, recursive=False)
        inherited = {id(weight) for child in children for weight in child.weights}
        for index, weight in enumerate(layer.weights):
            if id(weight) not in inherited:
                name = m.joined(path, weight.name)
                name = f"{name}_{index}" if name in self.unclaimed else name
                get = functools.partial(getattr, weight, "value")
                self.unclaimed[name] = m.Variable(name, id(weight), get, weight.assign)
        if layer.built:
            self._describe(path, layer)
        attributes = {id(value): key for key, value in vars(layer).items() if key[0] != "_"}
        for child in children:
            if id(child) not in seen:
                self._visit(m.joined(path, attributes.get(id(child), child.name)), child, seen)

    def _describe(self, path: str, layer: Any) -> None:
        claim = functools.partial(self.claim, path)
        settings = {"epsilon": getattr(layer, "epsilon", None)}
        if isinstance(layer, layers.Dense):
            self.add(path, m.LINEAR, claim("kernel", "weight", SWAP), claim("bias", "bias"))
        elif isinstance(layer, layers.Embedding):
            self.add(path, m.EMBEDDING, claim("embeddings", "weight"))
        elif isinstance(layer, _CONV + _TRANSPOSED + _DEPTHWISE + _SEPARABLE):
            self._add_conv(path, layer)
        elif isinstance(layer, layers.BatchNormalization):
            names, last = ("gamma", "beta", "moving_mean", "moving_variance"), layer.axis != 1
            self.add_norm(path, m.BATCH_NORM, names, channels_last=last, settings=settings)
        elif isinstance(layer, layers.GroupNormalization):
            settings["number of groups"] = layer.groups
            details = {"channels_last": layer.axis != 1, "settings": settings}
            self.add_norm(path, m.GROUP_NORM, ("gamma", "beta"), **details)
        elif isinstance(layer, layers.LayerNormalization):
            self.add_norm(path, m.LAYER_NORM, ("gamma", "beta"), settings=settings)
        elif isinstance(layer, layers.RMSNormalization):
            self.add_norm(path, m.RMS_NORM, ("scale",), settings=settings)
        elif isinstance(layer, layers.LSTMCell):
            self._add_cell(path, m.LSTM, "ifgo", claim("bias", m.gated("input bias", "ifgo")))
        elif isinstance(layer, layers.GRUCell) and layer.reset_after:
            roles = m.gated("input bias", "zrn") + m.gated("hidden bias", "zrn")
            flatten = Reshape((2, 3 * layer.units), (6 * layer.units,))
            self._add_cell(path, m.GRU, "zrn", claim("bias", roles, flatten))
        elif isinstance(layer, layers.GRUCell):
            bias = claim("bias", m.gated("input bias", "zrn"))
            self._add_cell(path, m.GRU_RESET_FIRST, "zrn", bias)

    def _add_conv(self, path: str, layer: Any) -> None:
        claim = functools.partial(self.claim, path)
        rank, bias = len(layer.kernel_size), claim("bias", "bias")
        move = kernel_to_back(rank)
        add = functools.partial(
            self.add,
            channels_last=layer.data_format == "channels_last",
            settings=m.conv_settings(rank, layer.strides, layer.dilation_rate),
        )
        if isinstance(layer, _TRANSPOSED):
            add(path, m.CONV_TRANSPOSE, claim("kernel", "weight", move), bias)
        elif isinstance(layer, _CONV):
            add(path, m.CONV, claim("kernel", "weight", move), bias, groups=layer.groups)
        else:
            name = "kernel" if isinstance(layer, _DEPTHWISE) else "depthwise_kernel"
            shape = tuple(getattr(layer, name).shape)
            regroup = Reshape(shape, (*shape[:rank], 1, math.prod(shape[rank:])))
            depthwise = claim(name, "weight", regroup, move)
            if isinstance(layer, _DEPTHWISE):
                add(path, m.CONV, depthwise, bias, groups=shape[rank])
            else:
                add(m.joined(path, "depthwise"), m.CONV, depthwise, groups=shape[rank])
                pointwise = claim("pointwise_kernel", "weight", move)
                unit = m.conv_settings(rank, 1, 1)
                add(m.joined(path, "pointwise"), m.CONV, pointwise, bias, settings=unit)

    def _add_cell(self, path: str, kind: str, gates: str, bias: list[m.Slot]) -> None:
        inputs = self.claim(path, "kernel", m.gated("input weight", gates), SWAP)
        hidden = self.claim(path, "recurrent_kernel", m.gated("hidden weight", gates), SWAP)
        self.add(path, kind, inputs, hidden, bias, time_major=False)

    def run(self, inputs: tuple[Any, ...]) -> Any:
        inputs = self.imported(inputs)
        if isinstance(self.root, keras.Function) and len(inputs) > 1:
            inputs = (list(inputs),)
        with keras.StatelessScope():  # a stateful recurrent layer would otherwise move on
            return self.root(*inputs, training=False)
