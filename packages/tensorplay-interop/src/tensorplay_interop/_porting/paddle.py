"""Paddle's layers."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.nn.layer import conv, norm, rnn

from tensorplay_interop._conversion import convert
from tensorplay_interop._porting import model as m
from tensorplay_interop._porting.steps import SWAP, Reshape

_TRANSPOSED = (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose)


def _write(tensor: Any, array: np.ndarray) -> None:
    # Unlike set_value(), this keeps a recurrent layer's weights in their one shared block.
    with paddle.no_grad():
        paddle.assign(convert(array, "paddle").to(tensor.place), tensor)


def _channels_last(layer: Any) -> bool:
    return (getattr(layer, "_data_format", None) or layer._data_layout)[1] != "C"


class PaddleModel(m.Model):
    family = backend = "paddle"

    def __init__(self, root: Any) -> None:
        super().__init__()
        self.root = root
        self._time_major: bool | None = None
        for path, layer in root.named_sublayers(include_self=True):
            if isinstance(layer, rnn.RNNBase | nn.RNN):
                self._time_major = layer.time_major
                continue  # its parameters are second names for those of its cells
            for key, tensor in {**layer._parameters, **layer._buffers}.items():
                if tensor is not None and key not in layer._non_persistable_buffer_names_set:
                    name, write = m.joined(path, key), functools.partial(_write, tensor)
                    self.unclaimed[name] = m.Variable(name, id(tensor), m.constant(tensor), write)
            self._describe(path, layer)

    def _describe(self, path: str, layer: Any) -> None:
        claim = functools.partial(self.claim, path)
        settings = {"epsilon": getattr(layer, "_epsilon", None)}
        if isinstance(layer, nn.Linear):
            self.add(path, m.LINEAR, claim("weight", "weight", SWAP), claim("bias", "bias"))
        elif isinstance(layer, nn.Embedding):
            self.add(path, m.EMBEDDING, claim("weight", "weight"))
        elif isinstance(layer, conv._ConvNd):
            self.add(
                path,
                m.CONV_TRANSPOSE if isinstance(layer, _TRANSPOSED) else m.CONV,
                claim("weight", "weight"),
                claim("bias", "bias"),
                groups=layer._groups,
                channels_last=_channels_last(layer),
                settings=m.conv_settings(len(layer._kernel_size), layer._stride, layer._dilation),
            )
        elif isinstance(layer, norm._BatchNormBase | nn.BatchNorm):
            names, last = ("weight", "bias", "_mean", "_variance"), _channels_last(layer)
            self.add_norm(path, m.BATCH_NORM, names, channels_last=last, settings=settings)
        elif isinstance(layer, nn.GroupNorm | norm._InstanceNormBase):
            grouped, last = isinstance(layer, nn.GroupNorm), _channels_last(layer)
            settings["number of groups"] = layer._num_groups if grouped else layer._num_features
            affine = ("weight" if grouped else "scale", "bias")
            self.add_norm(path, m.GROUP_NORM, affine, channels_last=last, settings=settings)
        elif isinstance(layer, nn.LayerNorm):
            shape = tuple(layer._normalized_shape)
            unflatten = Reshape((math.prod(shape),), shape)
            claims = [claim("weight", "scale", unflatten), claim("bias", "bias", unflatten)]
            self.add(path, m.LAYER_NORM, *claims, settings=settings)
        elif isinstance(layer, nn.LSTMCell | nn.GRUCell):
            kind = m.LSTM if isinstance(layer, nn.LSTMCell) else m.GRU
            claims = [
                claim(f"{part}_{side[0]}h", m.gated(f"{side} {part}", m.GATES[kind]))
                for part in ("weight", "bias")
                for side in ("input", "hidden")
            ]
            claims.append(claim("weight_ho", "projection", SWAP))
            self.add(path, kind, *claims, time_major=self._time_major)

    def run(self, inputs: tuple[Any, ...]) -> Any:
        modes = [(layer, layer.training) for layer in self.root.sublayers(include_self=True)]
        inputs = self.imported(inputs)
        if parameters := self.root.parameters():
            inputs = tuple(x.to(parameters[0].place) if paddle.is_tensor(x) else x for x in inputs)
        try:
            # Layer.eval() would also switch a mode of the whole process.
            for layer, _ in modes:
                layer.training = False
            with paddle.no_grad():
                return self.root(*inputs)
        finally:
            for layer, training in modes:
                layer.training = training
