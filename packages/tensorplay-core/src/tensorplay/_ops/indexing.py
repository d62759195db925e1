"""Reading and writing elements at the positions that tensors give."""

from __future__ import annotations

from typing import Any

import tensorplay as tp
from tensorplay import _C
from tensorplay._C import Tensor
from tensorplay._families import shaped, update
from tensorplay._ops._common import require_same_dtype, with_size, wrap_dim
from tensorplay._registry import op
from tensorplay._types import Ints, Number, Operand, Tensors


def index_shape(input: Tensor, indices: Tensors, dim: int) -> Ints:
    """The shape of ``input`` indexed along ``dim``, ``dim + 1``, ... by one tensor each."""
    shapes, shape = [index.shape for index in indices], tuple(input.shape)
    try:
        common = _C.broadcast(*shapes)
    except RuntimeError:
        listed = ", ".join(str(list(each)) for each in shapes)
        raise IndexError(
            f"shape mismatch: indexing tensors could not be broadcast together with shapes {listed}"
        ) from None
    if 0 in shape[dim : dim + len(indices)] and 0 not in common:
        raise IndexError(f"index is out of bounds for a dimension with size 0, in shape {shape}")
    return (*shape[:dim], *common, *shape[dim + len(indices) :])


@op(shaped(lambda input, indices, dim, wrap: (index_shape(input, indices, dim), input.dtype)))
def _index(input: Tensor, indices: Tensors, dim: int, wrap: bool) -> Tensor:
    """int64 indices address consecutive dims. With ``wrap``, negative ones count from the end."""


@op(update)
def _index_put(
    input: Tensor, indices: Tensors, values: Tensor, dim: int, wrap: bool, reduce: str
) -> Tensor:
    """Writes where ``_index`` reads. Its derivatives serve ``reduce`` "assign" and "sum"."""


_index.vjp(
    input=lambda grad, input_shape, indices, dim, wrap: _index_put.inplace(
        grad.new_zeros(input_shape), indices, grad, dim, wrap, "sum"
    )
)
_index_put.vjp(
    input=lambda grad, indices, dim, wrap, reduce: (
        grad
        if reduce == "sum"
        else _index_put(grad, indices, grad.new_zeros(()), dim, wrap, "assign")
    ),
    values=lambda grad, indices, dim, wrap: _index(grad, indices, dim, wrap),
)


def as_index(index: Tensor, error: type[Exception] = RuntimeError) -> Tensor:
    if index.dtype is not tp.int64 and index.dtype is not tp.int32 and index.numel():
        raise error(f"expected an index of dtype int32 or int64, but got {index.dtype}")
    return index if index.dtype is tp.int64 else index.long()


def _index_vector(index: Tensor) -> Tensor:
    if index.ndim > 1:
        raise IndexError(f"the index must be a vector, but has shape {tuple(index.shape)}")
    return as_index(index if index.ndim else index.view(1))


@op(method=True)
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along a dim at the positions in a vector."""
    dim = wrap_dim(dim, input.shape)
    if input.ndim:
        return _index(input, (_index_vector(index),), dim, False)
    return _index(input.view(1), (_index_vector(index),), 0, False).view(())


def _at_least_1d(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim else tensor.view(1)


@op(method=True, inplace=True, prepares=_index_put)
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Any:
    """Add ``alpha`` times each slice of ``source`` along a dim, where ``index`` says."""
    dim, index = wrap_dim(dim, input.shape), _index_vector(index)
    require_same_dtype(input, source)
    if _at_least_1d(source).shape != with_size(input.shape or (1,), dim, len(index)):
        raise RuntimeError(
            f"a source of shape {tuple(source.shape)} does not suit {len(index)} indices into "
            f"dim {dim} of shape {tuple(input.shape)}"
        )
    values = source if alpha == 1 else (source * alpha).to(source.dtype)
    return input, (index,), values, dim, False, "sum"


def _check_gather(input: Tensor, dim: int, index: Tensor) -> None:
    shape, wanted = input.shape or (1,), index.shape or (1,)
    pairs = enumerate(zip(wanted, shape, strict=False))
    if index.numel() and (
        len(shape) != len(wanted) or any(a > b for at, (a, b) in pairs if at != dim)
    ):
        raise RuntimeError(
            f"an index of shape {tuple(index.shape)} must have as many dims as the input's "
            f"{tuple(input.shape)}, and be no larger apart from dim {dim}"
        )


@op(shaped(lambda input, dim, index: (index.shape, input.dtype)))
def _gather(input: Tensor, dim: int, index: Tensor) -> Tensor: ...


@op(update)
def _scatter(input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str) -> Tensor:
    """Writes where ``_gather`` reads. Its derivatives serve ``reduce`` "assign" and "sum"."""


_gather.vjp(
    input=lambda grad, input_shape, dim, index: _scatter.inplace(
        grad.new_zeros(input_shape), dim, index, grad, "sum"
    )
)
_scatter.vjp(
    input=lambda grad, dim, index, reduce: (
        grad
        if reduce == "sum"
        else _scatter(grad, dim, index, grad.new_zeros(()).expand(index.shape), "assign")
    ),
    src=lambda grad, dim, index: _gather(grad, dim, index),
)


@op(method=True)
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """For each position of ``index``, the element of ``input`` there, moved along ``dim`` to it."""
    dim = wrap_dim(dim, input.shape)
    _check_gather(input, dim, index)
    if input.ndim and index.ndim:
        return _gather(input, dim, as_index(index))
    return _gather(_at_least_1d(input), 0, _at_least_1d(as_index(index))).view(index.shape)


def scatter_arguments(
    input: Tensor, dim: int, index: Tensor, src: Operand, reduce: str
) -> tuple[Any, ...]:
    dim = wrap_dim(dim, input.shape)
    _check_gather(input, dim, index)
    if not isinstance(src, Tensor):
        src = input.new_full((), src).expand(index.shape)
    require_same_dtype(input, src)
    index, src = _at_least_1d(as_index(index)), _at_least_1d(src)
    if not index.numel():
        index = index.view((0,) * max(input.ndim, 1))
        src = src.reshape(-1)[:0].view(index.shape)
    if src.ndim != index.ndim or any(a > b for a, b in zip(index.shape, src.shape, strict=True)):
        raise RuntimeError(
            f"an index of shape {tuple(index.shape)} does not fit a src of shape {tuple(src.shape)}"
        )
    return (
        input,
        dim,
        index,
        src if src.shape == index.shape else src[tuple(map(slice, index.shape))],
        reduce,
    )


@op(method=True, inplace=True, prepares=_scatter)
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Number | None = None,
) -> Any:
    """The reverse of ``gather``: write ``src``, or a number, at the positions ``index`` gives."""
    if (src is None) == (value is None):
        raise TypeError("expected exactly one of 'src' and 'value'")
    return scatter_arguments(input, dim, index, value if src is None else src, "assign")


@op(method=True, inplace=True, prepares=_scatter)
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    """``scatter``, adding to what is there."""
    return scatter_arguments(input, dim, index, src, "sum")


@op(method=True, inplace=True)
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """The tensor with ``value`` wherever the mask holds."""
    if not isinstance(value, Tensor):
        return tp.where(mask, input.new_full((), value), input)
    if value.ndim:
        raise RuntimeError(
            f"the value must be a 0-dimensional tensor, but has shape {tuple(value.shape)}"
        )
    return tp.where(mask, value.to(input.dtype), input)


@op(shaped(lambda input, count: ((count, input.ndim), tp.int64)), differentiable=0)
def _nonzero(input: Tensor, count: int) -> Tensor: ...


@op(method=True)
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The positions of the non-zero elements: a row each, or a tensor per dim."""
    mask = (_at_least_1d(input) if as_tuple else input).bool()
    positions = _nonzero(mask, mask.sum().item())
    return positions.unbind(1) if as_tuple else positions
