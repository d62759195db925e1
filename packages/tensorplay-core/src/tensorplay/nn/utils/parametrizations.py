"""Ready-made parametrizations: weight norm, spectral norm and orthogonal matrices."""

from __future__ import annotations

from typing import Any, TypeVar

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.nn import functional as F
from tensorplay.nn.modules.module import Module
from tensorplay.nn.utils import _weight_scales as scales
from tensorplay.nn.utils.parametrize import register_parametrization

__all__ = ["orthogonal", "spectral_norm", "weight_norm"]

_M = TypeVar("_M", bound=Module)
_WARM_UP_ITERATIONS = 15
_ORTHOGONAL_MAPS = ("matrix_exp", "cayley", "householder")


class _WeightNorm(Module):
    def __init__(self, dim: int | None = 0) -> None:
        super().__init__()
        self.dim = -1 if dim is None else dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return scales.with_norms(weight_v, weight_g, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return tp.norm_except_dim(weight, 2, self.dim), weight


class _RenameOlderKeys:
    """Lets a checkpoint of the hook-style weight norm load into the parametrized one."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        keys = [f"{prefix}{self.name}_{part}" for part in "gv"]
        if all(key in state_dict for key in keys):
            for index, key in enumerate(keys):
                new_key = f"{prefix}parametrizations.{self.name}.original{index}"
                state_dict[new_key] = state_dict.pop(key)


def weight_norm(module: _M, name: str = "weight", dim: int | None = 0) -> _M:
    """Train the norm and the direction of each slice along `dim` apart; with None, of the whole."""
    scales.tensor_of(module, name)
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module._register_load_state_dict_pre_hook(_RenameOlderKeys(name))
    return module


class _SpectralNorm(Module):
    def __init__(
        self, weight: Tensor, n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12
    ) -> None:
        super().__init__()
        if not -weight.ndim <= dim < weight.ndim:
            raise IndexError(f"dim {dim} is out of range for shape {tuple(weight.shape)}")
        self.dim, self.eps = dim % weight.ndim, eps
        self.n_power_iterations = scales.checked_iterations(n_power_iterations)
        if weight.ndim > 1:
            matrix = scales.as_matrix(weight, dim)
            left, right = scales.random_unit_vectors(matrix, eps)
            scales.power_iterate(matrix, left, right, _WARM_UP_ITERATIONS, eps)
            self.register_buffer("_u", left)
            self.register_buffer("_v", right)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return F.normalize(weight, dim=0, eps=self.eps)
        matrix = scales.as_matrix(weight, self.dim)
        if self.training:
            scales.power_iterate(matrix, self._u, self._v, self.n_power_iterations, self.eps)
        return weight / scales.singular_value(matrix, self._u, self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: _M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> _M:
    """Divide the tensor by its largest singular value, as a matrix whose rows lie along `dim`.

    The value is an estimate, which each read in training refines by `n_power_iterations`.
    """
    weight, rows = scales.tensor_of(module, name), scales.output_dim(module, dim)
    step = _SpectralNorm(weight, n_power_iterations, rows, eps)
    return register_parametrization(module, name, step)


def _identity(rows: int, columns: int, like: Tensor) -> Tensor:
    return tp.eye(rows, columns, dtype=like.dtype, device=like.device)


def _orthonormalized(columns: Tensor) -> Tensor:
    """Gram-Schmidt's result, which leaves orthonormal columns as they are."""
    q, r = tp.linalg.qr(columns)
    signs = r.diagonal(0, -2, -1).sgn()
    return q * signs.masked_fill(signs == 0, 1).unsqueeze(-2)


class _Orthogonal(Module):
    """Maps the entries below the diagonal of a tall matrix to orthonormal columns.

    A wide matrix is transposed on the way in and out. With a trivialization, the result is a
    rotation of `base`, so that training starts where the map is best conditioned.
    """

    def __init__(
        self, weight: Tensor, orthogonal_map: str, *, use_trivialization: bool = True
    ) -> None:
        super().__init__()
        if weight.is_complex() and orthogonal_map == "householder":
            raise ValueError("the householder map does not support complex tensors")
        self.shape, self.orthogonal_map = weight.shape, orthogonal_map
        if use_trivialization:
            self.register_buffer("base", None)

    def _turned(self, matrix: Tensor) -> Tensor:
        return matrix.mT if self.shape[-2] < self.shape[-1] else matrix

    def forward(self, X: Tensor) -> Tensor:
        tall = self._turned(X)
        rows, columns = tall.shape[-2:]
        if self.orthogonal_map == "householder":
            reflectors = tall.tril(-1)
            factors = 2 / (1 + reflectors.square().sum(-2))
            # The diagonal holds each column's sign, and is not trained.
            signs = tall.detach().diagonal(0, -2, -1).sign().unsqueeze(-2)
            result = tp.linalg.householder_product(reflectors, factors) * signs
        else:
            lower = F.pad(tall.tril(), (0, rows - columns))
            skew = lower - lower.mH
            if self.orthogonal_map == "cayley":
                one = _identity(rows, rows, skew)
                result = tp.linalg.solve(one - skew / 2, one + skew / 2)[..., :columns]
            else:
                result = tp.linalg.matrix_exp(skew)[..., :columns]
        return self._turned(self.base @ result if "base" in self._buffers else result)

    def right_inverse(self, Q: Tensor) -> Tensor:
        if Q.shape != self.shape:
            raise ValueError(f"expected shape {tuple(self.shape)}, but got {tuple(Q.shape)}")
        tall = self._turned(Q)
        *batch, rows, columns = tall.shape
        if "base" in self._buffers:
            filler = tp.randn((*batch, rows, rows - columns), dtype=Q.dtype, device=Q.device)
            self.base = _orthonormalized(tp.cat([tall, filler], -1))
            start = tp.zeros_like(Q)
            start.diagonal(0, -2, -1).fill_(-1)
            return start
        if self.orthogonal_map != "householder":
            raise NotImplementedError(
                f"the {self.orthogonal_map} map can be assigned only with use_trivialization=True"
            )
        packed, factors = tp.geqrf(tall)
        diagonal = packed.diagonal(0, -2, -1)
        # A factor of zero stands for no reflection, where `forward` will flip the column.
        diagonal.copy_(tp.where((diagonal < 0) != (factors == 0), -1, 1))
        return self._turned(packed)


def orthogonal(
    module: _M,
    name: str = "weight",
    orthogonal_map: str | None = None,
    *,
    use_trivialization: bool = True,
) -> _M:
    """Keep the columns of a matrix, or the rows of a wide one, orthonormal.

    The map is `"matrix_exp"`, the default for square or complex matrices, `"householder"`, the
    default for others, or `"cayley"`. The trivialization stores one more square matrix.
    """
    weight = scales.tensor_of(module, name)
    if weight.ndim < 2:
        raise ValueError(f"expected a matrix or a batch of them, got shape {tuple(weight.shape)}")
    if orthogonal_map is None:
        square = weight.shape[-2] == weight.shape[-1]
        orthogonal_map = "matrix_exp" if square or weight.is_complex() else "householder"
    if orthogonal_map not in _ORTHOGONAL_MAPS:
        raise ValueError(f"orthogonal_map must be in {_ORTHOGONAL_MAPS}, got {orthogonal_map!r}")
    step = _Orthogonal(weight, orthogonal_map, use_trivialization=use_trivialization)
    return register_parametrization(module, name, step, unsafe=True)
