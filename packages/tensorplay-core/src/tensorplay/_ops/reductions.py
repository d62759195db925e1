"""Sums, products, means and extremes over dimensions."""

from __future__ import annotations

import math
from typing import Any

import tensorplay as tp
from tensorplay import _families as family
from tensorplay._C import Tensor
from tensorplay._dtypes import finfo, float32, float64, is_inexact
from tensorplay._families import reduction
from tensorplay._ops._common import conjugate, widened, with_size, wrap_dims
from tensorplay._ops.indexing import _gather
from tensorplay._registry import op
from tensorplay._types import DType, Ints, Number, Sizes


def kept_shape(shape: Ints, dims: Ints) -> Ints:
    """The shape after reducing the wrapped ``dims`` with ``keepdim``."""
    return tuple(1 if at in dims else size for at, size in enumerate(shape))


def restore_dims(reduced: Tensor, shape: Ints, dim: Ints | None, keepdim: bool) -> Tensor:
    """Put a reduction's dims back, with size 1, so that it broadcasts against its input."""
    if keepdim or not dim or not shape:
        return reduced
    return reduced.reshape(kept_shape(shape, wrap_dims(dim, shape)))


def gathered_last(input: Tensor, dims: Ints) -> Tensor:
    """With the wrapped ``dims`` merged into one last dim."""
    kept = [at for at in range(input.ndim) if at not in dims]
    sizes = [input.size(at) for at in kept]
    return input.permute([*kept, *dims]).reshape([*sizes, math.prod(map(input.size, dims))])


def shifted(input: Tensor, dim: int, filler: Number, forwards: bool = True) -> Tensor:
    """Moved one place along a dim, with ``filler`` in the place left open."""
    length = input.size(dim)
    if not length:
        return input
    edge = input.new_full(with_size(input.shape, dim, 1), filler)
    rest = input.narrow(dim, 0 if forwards else 1, length - 1)
    return tp.cat([edge, rest] if forwards else [rest, edge], dim)


def as_inexact(input: Tensor) -> Tensor:
    return input if is_inexact(input.dtype) else input.to(tp.get_default_dtype())


def reduced_count(shape: Ints, dim: Ints | None) -> int:
    return math.prod([shape[at] for at in wrap_dims(dim, shape)])


@op(reduction(family.WIDENS_INTEGERS), method=True)
def sum(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The sum over some dims, or all. Integers add up in int64."""


sum.vjp(
    input=lambda grad, input_shape, dim, keepdim: restore_dims(
        grad, input_shape, dim, keepdim
    ).expand(input_shape)
)


@op(reduction(family.NEEDS_INEXACT), method=True)
def mean(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The mean over some dims, or all."""
    total = sum(widened(input), dim, keepdim, dtype=dtype)
    return (total / reduced_count(input.shape, dim)).to(dtype or input.dtype)


mean.vjp(
    input=lambda grad, input_shape, dim, keepdim: restore_dims(
        grad / reduced_count(input_shape, dim), input_shape, dim, keepdim
    ).expand(input_shape)
)


@op(reduction(family.WIDENS_INTEGERS), method=True, autocast="float32")
def prod(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The product over some dims, or all. Integers multiply in int64."""


def _product_gradient(grad: Tensor, input: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    # Multiplying the elements on either side needs no division, and so is exact at zeros.
    dims = wrap_dims(dim, input.shape)
    rows = gathered_last(widened(input.to(grad.dtype)), dims)
    before = shifted(rows.cumprod(-1), -1, 1)
    after = shifted(rows.flip(-1).cumprod(-1), -1, 1).flip(-1)
    order = sorted(range(input.ndim), key=dims.__contains__)
    others = (before * after).reshape([input.size(at) for at in order])
    others = others.permute([order.index(at) for at in range(input.ndim)])
    return restore_dims(grad, input.shape, dim, keepdim) * conjugate(others)


prod.vjp(input=_product_gradient)


_LARGEST = {kind: finfo(kind).max for kind in (float32, float64)}


@op(reduction(family.NEEDS_INEXACT))
def _logsumexp(input: Tensor, dim: Ints, keepdim: bool) -> Tensor:
    values = widened(input)
    if not input.numel():
        return sum(input, dim, keepdim).log()
    peak = amax((values.real if values.is_complex() else values).detach(), dim, True)
    limit = _LARGEST[peak.dtype]
    peak = peak.clamp(-limit, limit)  # as infinity less itself is NaN
    total = sum((values - peak).exp_(), dim, keepdim)
    return (total.log() + peak.view(total.shape)).to(input.dtype)


def _logsumexp_gradient(
    grad: Tensor, input: Tensor, out: Tensor, dim: Ints, keepdim: bool
) -> Tensor:
    grad, out = (restore_dims(each, input.shape, dim, keepdim) for each in (grad, out))
    return grad * conjugate((widened(input) - out).exp_())


_logsumexp.vjp(input=_logsumexp_gradient)


@op(method=True, aliases=["special.logsumexp"])
def logsumexp(input: Tensor, dim: Ints, keepdim: bool = False) -> Tensor:
    """The logarithm of the sum of exponentials over some dims, without overflow."""
    return _logsumexp(as_inexact(input), dim, keepdim)


@op(namespace=None, method=True)
def sum_to_size(input: Tensor, size: Sizes) -> Tensor:
    """Sum over the dims along which a tensor of shape ``size`` would broadcast to this one."""
    if not size:
        return sum(input)
    shape = input.shape
    extra = len(shape) - len(size)
    dims = [*range(extra)]
    for dim, (have, want) in enumerate(zip(tuple(shape)[extra:], size, strict=False), extra):
        if have != want:
            dims.append(dim if want == 1 else -1)
    if extra < 0 or -1 in dims:
        raise RuntimeError(f"size {size} is not expandable to size {tuple(shape)}")
    if not dims:
        return input
    return sum(input, dims) if len(dims) == extra else sum(input, dims, True).view(size)


def extreme_gradient(
    grad: Tensor, input: Tensor, out: Tensor, dim: Ints | None, keepdim: bool
) -> Tensor:
    """Equal extremes share the gradient."""
    grad, out = (restore_dims(each, input.shape, dim, keepdim) for each in (grad, out))
    chosen = (input == out) | input.isnan()
    return chosen * (grad / sum(chosen, dim, True))


@op(reduction(family.NO_IDENTITY), method=True)
def amax(input: Tensor, dim: Ints | None = (), keepdim: bool = False) -> Tensor:
    """The greatest element over some dims, or all."""


@op(reduction(family.NO_IDENTITY), method=True)
def amin(input: Tensor, dim: Ints | None = (), keepdim: bool = False) -> Tensor:
    """The least element over some dims, or all."""


amax.vjp(input=extreme_gradient)
amin.vjp(input=extreme_gradient)
_position = reduction(family.NO_IDENTITY | family.INDEX_RESULT)


@op(_position, method=True, differentiable=0)
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first greatest element along a dim, or in the flattened tensor."""


@op(_position, method=True, differentiable=0)
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first least element along a dim, or in the flattened tensor."""


def _extreme(input: Tensor, dim: Any, keepdim: bool, other: Tensor | None, greatest: bool) -> Any:
    if other is not None or isinstance(dim, Tensor):
        return (tp.maximum if greatest else tp.minimum)(input, dim if other is None else other)
    if dim is None or isinstance(dim, list | tuple):
        return (amax if greatest else amin)(input, dim, keepdim)
    comparable = input.byte() if input.dtype is tp.bool else input
    indices = (argmax if greatest else argmin)(comparable, dim, True)
    values = _gather(input, dim % input.ndim, indices) if input.ndim else input.clone()
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


@op(method=True, returns=("values", "indices"))
def max(
    input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None
) -> Any:
    """The greatest element; along a dim, those and their indices; with a tensor, ``maximum``."""
    return _extreme(input, dim, keepdim, other, greatest=True)


@op(method=True, returns=("values", "indices"))
def min(
    input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None
) -> Any:
    """The least element; along a dim, those and their indices; with a tensor, ``minimum``."""
    return _extreme(input, dim, keepdim, other, greatest=False)


@op(method=True, returns=("min", "max"), strict_out=True)
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    """The least and the greatest element, along a dim or of all."""
    return amin(input, dim, keepdim), amax(input, dim, keepdim)


_truth = reduction(family.TRUTH_RESULT | family.EMPTY_MEANS_NONE)


@op(_truth, method=True, differentiable=0)
def any(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """Whether any element is non-zero, over some dims or all."""


@op(_truth, method=True, differentiable=0)
def all(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """Whether every element is non-zero, over some dims or all."""


@op(method=True)
def count_nonzero(input: Tensor, dim: Ints | None = None) -> Tensor:
    """How many elements are not zero, over some dims or all."""
    return sum(input.bool(), dim)


@op(reduction(family.NEEDS_INEXACT))
def _nansum(input: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    return sum(input.masked_fill(input.isnan(), 0), dim, keepdim)


_nansum.vjp(
    input=lambda grad, input, dim, keepdim: tp.where(
        input.isnan(), 0, restore_dims(grad, input.shape, dim, keepdim)
    )
)


@op(method=True)
def nansum(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """``sum``, counting NaN as zero."""
    if input.is_floating_point() and dtype in (None, input.dtype):
        return _nansum(input, dim, keepdim)
    known = input.masked_fill(input.isnan(), 0) if is_inexact(input.dtype) else input
    return sum(known, dim, keepdim, dtype=dtype)


@op(method=True)
def nanmean(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The mean of the elements that are not NaN, over some dims or all."""
    for kind in (input.dtype, dtype or input.dtype):
        if not is_inexact(kind):
            raise RuntimeError(f"the dtype must be floating point or complex, but got {kind}")
    values = input.to(dtype or input.dtype)
    total = nansum(widened(values), dim, keepdim)
    return (total / sum(values == values, dim, keepdim)).to(values.dtype)


@op(method=True)
def hash_tensor(input: Tensor, dim: Ints = (), *, keepdim: bool = False, mode: int = 0) -> Tensor:
    """The exclusive or of the elements' bits, each widened to 64, over some dims or all."""
    if mode != 0:
        raise RuntimeError(f"the only mode is 0, but got {mode}")
    if input.is_complex():
        raise NotImplementedError(f"expected a real tensor, but got {input.dtype}")
    if not reduced_count(input.shape, dim):
        raise (IndexError if dim else RuntimeError)(
            f"expected reduction dims of non-zero size, but the shape is {tuple(input.shape)}"
        )
    dims = wrap_dims(dim, input.shape)
    bits = input.detach().double().view(tp.int64) if input.is_floating_point() else input.long()
    bits = gathered_last(bits, dims)
    while (length := bits.size(-1)) > 1:
        first, second, odd = bits.split([length // 2, length // 2, length % 2], -1)
        bits = tp.cat([first ^ second, odd], -1)
    hashes = bits.squeeze(-1).to(tp.uint64)
    return hashes.reshape(kept_shape(input.shape, dims)) if keepdim else hashes
