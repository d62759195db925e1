"""The modules of PyTorch and of TensorPlay."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np

from tensorplay_interop._conversion import convert
from tensorplay_interop._porting import model as m


class TorchModel(m.Model):
    family = "torch"

    def __init__(self, root: Any, backend: str) -> None:
        super().__init__()
        self.root, self.backend, self.torch = root, backend, importlib.import_module(backend)
        for path, module in root.named_modules():
            for key, tensor in {**module._parameters, **module._buffers}.items():
                if tensor is not None and key not in module._non_persistent_buffers_set:
                    name, write = m.joined(path, key), functools.partial(self._write, tensor)
                    self.unclaimed[name] = m.Variable(name, id(tensor), m.constant(tensor), write)
            self._describe(path, module)

    def _write(self, tensor: Any, array: np.ndarray) -> None:
        with self.torch.no_grad():
            tensor.copy_(convert(array, self.backend))

    def _describe(self, path: str, module: Any) -> None:
        nn = self.torch.nn
        plain = {nn.Linear: m.LINEAR, nn.Embedding: m.EMBEDDING, nn.EmbeddingBag: m.EMBEDDING}
        norm = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")

        def weight_and_bias() -> list[list[m.Slot]]:
            return [self.claim(path, name, name) for name in ("weight", "bias")]

        if kind := next((plain[base] for base in plain if isinstance(module, base)), None):
            self.add(path, kind, *weight_and_bias())
        elif isinstance(module, nn.modules.conv._ConvNd):
            kind = m.CONV_TRANSPOSE if module.transposed else m.CONV
            settings = m.conv_settings(len(module.kernel_size), module.stride, module.dilation)
            details = {"groups": module.groups, "channels_last": False, "settings": settings}
            self.add(path, kind, *weight_and_bias(), **details)
        elif isinstance(module, nn.modules.batchnorm._BatchNorm):
            settings = {"epsilon": module.eps}
            self.add_norm(path, m.BATCH_NORM, norm, channels_last=False, settings=settings)
        elif isinstance(module, nn.GroupNorm | nn.modules.instancenorm._InstanceNorm):
            groups = module.num_groups if isinstance(module, nn.GroupNorm) else module.num_features
            settings = {"epsilon": module.eps, "number of groups": groups}
            self.add_norm(path, m.GROUP_NORM, norm, channels_last=False, settings=settings)
        elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
            kind = m.LAYER_NORM if isinstance(module, nn.LayerNorm) else m.RMS_NORM
            self.add_norm(path, kind, norm, settings={"epsilon": module.eps})
        elif isinstance(module, nn.LSTMCell | nn.GRUCell):
            self._add_cell(path, m.LSTM if isinstance(module, nn.LSTMCell) else m.GRU, "", None)
        elif isinstance(module, nn.LSTM | nn.GRU):
            kind = m.LSTM if isinstance(module, nn.LSTM) else m.GRU
            for depth in range(module.num_layers):
                for direction in ("", "_reverse")[: 1 + module.bidirectional]:
                    self._add_cell(path, kind, f"_l{depth}{direction}", not module.batch_first)

    def _add_cell(self, path: str, kind: str, suffix: str, time_major: bool | None) -> None:
        claims = [
            self.claim(path, f"{part}_{side[0]}h{suffix}", m.gated(f"{side} {part}", m.GATES[kind]))
            for part in ("weight", "bias")
            for side in ("input", "hidden")
        ]
        claims.append(self.claim(path, f"weight_hr{suffix}", "projection"))
        self.add(m.joined(path, suffix[1:]), kind, *claims, time_major=time_major)

    def run(self, inputs: tuple[Any, ...]) -> Any:
        modes = [(module, module.training) for module in self.root.modules()]
        inputs = self.imported(inputs)
        if (first := next(self.root.parameters(), None)) is not None:
            inputs = tuple(x.to(first.device) if self.torch.is_tensor(x) else x for x in inputs)
        try:
            self.root.eval()
            with self.torch.no_grad():
                return self.root(*inputs)
        finally:
            for module, training in modes:
                module.training = training
