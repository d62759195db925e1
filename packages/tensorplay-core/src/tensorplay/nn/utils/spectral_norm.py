"""Spectral normalization by a hook. `parametrizations.spectral_norm` is the newer style."""

from __future__ import annotations

from typing import Any, TypeVar

from tensorplay import Tensor
from tensorplay.nn.modules.module import Module
from tensorplay.nn.parameter import Parameter
from tensorplay.nn.utils import _weight_scales as scales
from tensorplay.nn.utils._recomputed import remove_hook, replaced_parameter

__all__ = ["SpectralNorm", "remove_spectral_norm", "spectral_norm"]

_M = TypeVar("_M", bound=Module)


class SpectralNorm:
    """The hook that computes the tensor `name` from `name_orig`, `name_u` and `name_v`."""

    _version = 1

    def __init__(
        self, name: str = "weight", n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12
    ) -> None:
        self.name, self.dim, self.eps = name, dim, eps
        self.n_power_iterations = scales.checked_iterations(n_power_iterations)

    @staticmethod
    def apply(
        module: Module, name: str, n_power_iterations: int, dim: int, eps: float
    ) -> SpectralNorm:
        hook = SpectralNorm(name, n_power_iterations, dim, eps)
        weight = replaced_parameter(module, SpectralNorm, name)
        vectors = scales.random_unit_vectors(hook.reshape_weight_to_matrix(weight), eps)
        module.register_parameter(f"{name}_orig", weight)
        delattr(module, name)
        setattr(module, name, weight.data)
        for suffix, vector in zip("uv", vectors, strict=True):
            module.register_buffer(f"{name}_{suffix}", vector)
        module.register_forward_pre_hook(hook)
        module._register_state_dict_hook(hook._note_version)
        return hook

    def _note_version(self, module: Module, state: Any, prefix: str, metadata: Any) -> None:
        metadata.setdefault("spectral_norm", {})[f"{self.name}.version"] = self._version

    def reshape_weight_to_matrix(self, weight: Tensor) -> Tensor:
        return scales.as_matrix(weight, self.dim)

    def compute_weight(self, module: Module, do_power_iteration: bool) -> Tensor:
        weight, left, right = (getattr(module, f"{self.name}_{s}") for s in ("orig", "u", "v"))
        matrix = self.reshape_weight_to_matrix(weight)
        if do_power_iteration:
            scales.power_iterate(matrix.mH, right, left, self.n_power_iterations, self.eps)
        return weight / scales.singular_value(matrix, left, right)

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self.name, self.compute_weight(module, module.training))

    def remove(self, module: Module) -> None:
        weight = Parameter(self.compute_weight(module, False))
        for suffix in ("", "_orig", "_u", "_v"):
            delattr(module, self.name + suffix)
        setattr(module, self.name, weight)
        for key, hook in list(module._state_dict_hooks.items()):
            if hook == self._note_version:
                del module._state_dict_hooks[key]


def spectral_norm(
    module: _M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> _M:
    """Divide a parameter by its largest singular value, as a matrix whose rows lie along `dim`.

    The value is an estimate, which each call in training refines by `n_power_iterations`.
    """
    SpectralNorm.apply(module, name, n_power_iterations, scales.output_dim(module, dim), eps)
    return module


def remove_spectral_norm(module: _M, name: str = "weight") -> _M:
    """Make the tensor an ordinary parameter again, with its normalized value."""
    remove_hook(module, SpectralNorm, name)
    return module
