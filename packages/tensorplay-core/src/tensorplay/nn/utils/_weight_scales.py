"""The mathematics that both styles of weight norm and spectral norm share."""

from __future__ import annotations

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.nn import functional as F
from tensorplay.nn.modules.conv import _ConvTransposeNd
from tensorplay.nn.modules.module import Module


def with_norms(direction: Tensor, norms: Tensor, dim: int) -> Tensor:
    """`direction`, scaled so that its slices along `dim` have these norms."""
    return direction * (norms / tp.norm_except_dim(direction, 2, dim))


def tensor_of(module: Module, name: str) -> Tensor:
    if not isinstance(tensor := getattr(module, name, None), Tensor):
        raise ValueError(f"{module._get_name()} has no parameter or buffer '{name}'")
    return tensor


def output_dim(module: Module, dim: int | None) -> int:
    """`dim`, or by default the dimension of the module's weight that counts its outputs."""
    return int(isinstance(module, _ConvTransposeNd)) if dim is None else dim


def checked_iterations(count: int) -> int:
    if count <= 0:
        raise ValueError(f"n_power_iterations must be positive, but got {count}")
    return count


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def random_unit_vectors(matrix: Tensor, eps: float) -> list[Tensor]:
    """A first guess at the leading left and right singular vectors."""
    return [F.normalize(matrix.new_empty(n).normal_(), dim=0, eps=eps) for n in matrix.shape]


def power_iterate(matrix: Tensor, left: Tensor, right: Tensor, count: int, eps: float) -> None:
    """Move two vectors towards the leading singular ones, in place, starting from `right`."""
    with tp.no_grad():
        for _ in range(count):
            left.copy_(F.normalize(matrix.mv(right), dim=0, eps=eps))
            right.copy_(F.normalize(matrix.mH.mv(left), dim=0, eps=eps))


def singular_value(matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
    # Copies, as the next call overwrites the vectors, maybe before this one's backward pass.
    return tp.vdot(left.clone(), matrix.mv(right.clone()))
