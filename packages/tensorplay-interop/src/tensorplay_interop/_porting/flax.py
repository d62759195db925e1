"""Flax's two kinds of module: nnx, which holds its variables, and linen, which is given them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, MutableMapping
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from tensorplay_interop._conversion import convert
from tensorplay_interop._porting import model as m
from tensorplay_interop._porting.report import refusal
from tensorplay_interop._porting.steps import SWAP, Flip, Step, Transpose, kernel_to_back


def _placed_like(old: Any, array: np.ndarray) -> Any:
    if isinstance(old, np.ndarray):
        return array.copy()
    new = convert(array, "flax", copy=True)
    return jax.device_put(new, old.sharding) if old.committed else new


class _FlaxModel(m.Model):
    family = backend = "flax"
    _time_major: bool | None = None

    def _describe(self, path: str, module: Any, api: Any) -> None:
        claim = functools.partial(self.claim, path)
        settings = {"epsilon": getattr(module, "epsilon", None)}
        norm = ("scale", "bias", "mean", "var")
        if isinstance(module, (linen.Dense, nnx.Linear)):
            self.add(path, m.LINEAR, claim("kernel", "weight", SWAP), claim("bias", "bias"))
        elif isinstance(module, api.Embed):
            self.add(path, m.EMBEDDING, claim("embedding", "weight"))
        elif isinstance(module, api.Conv | api.ConvTranspose):
            self._add_conv(path, module, isinstance(module, api.ConvTranspose))
        elif isinstance(module, api.BatchNorm):
            last = module.axis != 1
            self.add_norm(path, m.BATCH_NORM, norm, channels_last=last, settings=settings)
        elif isinstance(module, api.GroupNorm | api.InstanceNorm):
            settings["number of groups"] = getattr(module, "num_groups", None)
            self.add_norm(path, m.GROUP_NORM, norm, channels_last=True, settings=settings)
        elif isinstance(module, api.LayerNorm | api.RMSNorm):
            kind = m.LAYER_NORM if isinstance(module, api.LayerNorm) else m.RMS_NORM
            self.add_norm(path, kind, norm, settings=settings)
        elif isinstance(module, api.RNN):
            self._time_major = module.time_major
        elif isinstance(module, api.LSTMCell | api.OptimizedLSTMCell | api.GRUCell):
            self._add_cell(path, m.GRU if isinstance(module, api.GRUCell) else m.LSTM)

    def _add_conv(self, path: str, module: Any, transposed: bool) -> None:
        rank = np.size(module.kernel_size)
        steps: tuple[Step, ...] = (kernel_to_back(rank),)
        if transposed and not module.transpose_kernel:
            spatial = tuple(range(rank))
            steps = Flip(spatial), Transpose((rank, rank + 1, *spatial))
        self.add(
            path,
            m.CONV_TRANSPOSE if transposed else m.CONV,
            self.claim(path, "kernel", "weight", *steps),
            self.claim(path, "bias", "bias"),
            groups=getattr(module, "feature_group_count", 1),
            channels_last=True,
            settings=m.conv_settings(rank, module.strides, module.kernel_dilation),
        )

    def _add_cell(self, path: str, kind: str) -> None:
        """A cell has a dense layer per side, or one per side and gate."""
        slots = []
        for side in ("input", "hidden"):
            gates_of = {f"dense_{side[0]}": m.GATES[kind]}
            gates_of |= {side[0] + gate + end: gate for gate in m.GATES[kind] for end in ("", "_")}
            for name, gates in gates_of.items():
                slots += self.claim(path, f"{name}.kernel", m.gated(f"{side} weight", gates), SWAP)
                slots += self.claim(path, f"{name}.bias", m.gated(f"{side} bias", gates))
        self.add(path, kind, slots, time_major=self._time_major)


class NnxModel(_FlaxModel):
    def __init__(self, root: Any) -> None:
        super().__init__()
        self.root = root
        modules: dict[int, tuple[str, Any]] = {}
        self._visit("", root, modules)
        for path, module in modules.values():
            self._describe(path, module, nnx)

    def _visit(self, path: str, node: Any, modules: dict[int, tuple[str, Any]]) -> None:
        """Walk in the order of definition; nnx's own iterators sort by name."""
        children: Any = ()
        if isinstance(node, nnx.Variable):
            if not isinstance(node, nnx.RngState | nnx.Intermediate | nnx.Cache):
                write = lambda array: node.set_value(_placed_like(node.get_value(), array))
                if node.get_value() is not None:
                    self.unclaimed[path] = m.Variable(path, id(node), node.get_value, write)
        elif isinstance(node, nnx.Module) and id(node) not in modules:
            modules[id(node)] = path, node
            children = vars(node).items()
        elif isinstance(node, Mapping):
            children = node.items()
        elif isinstance(node, list | tuple):
            children = enumerate(node)
        for key, child in children:
            self._visit(m.joined(path, key), child, modules)

    def run(self, inputs: tuple[Any, ...]) -> Any:
        clone = nnx.clone(self.root)
        clone.eval()
        return clone(*self.imported(inputs))


class LinenModel(_FlaxModel):
    def __init__(self, root: Any, variables: Any, inputs: tuple[Any, ...] | None) -> None:
        super().__init__()
        self.root, self.variables = root, variables
        if not isinstance(variables, Mapping) or "params" not in variables:
            raise TypeError("a linen module needs the dict that its init() returns, with 'params'")
        if inputs is None:
            raise refusal(["a linen module shows its layers only as it runs; pass example_input"])
        for collection, tree in variables.items():
            if collection not in ("intermediates", "cache"):
                self._visit("" if collection in ("params", "batch_stats") else collection, tree)
        modules: dict[str, Any] = {}

        def record(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            if context.method_name != "setup" and context.module.scope is not None:
                modules.setdefault(m.joined(*context.module.path), context.module)
            return method(*args, **kwargs)

        with linen.intercept_methods(record):
            self.run(inputs)
        for path, module in modules.items():
            self._describe(path, module, linen)

    def _visit(self, path: str, tree: Any) -> None:
        for key, value in tree.items():
            name = m.joined(path, key)
            if isinstance(value, Mapping):
                self._visit(name, value)
            else:
                get = functools.partial(self._read, tree, key)
                write = functools.partial(self._write, tree, key)
                self.unclaimed[name] = m.Variable(name, (id(tree), key), get, write)

    @staticmethod
    def _read(tree: Any, key: str) -> Any:
        return linen.meta.unbox(tree[key])

    def _write(self, tree: Any, key: str, array: np.ndarray) -> None:
        if not isinstance(tree, MutableMapping):
            raise refusal(["its variables are frozen; pass flax.core.unfreeze(variables)"])
        tree[key] = linen.meta.replace_boxed(tree[key], _placed_like(self._read(tree, key), array))

    def run(self, inputs: tuple[Any, ...]) -> Any:
        return self.root.apply(self.variables, *self.imported(inputs))
