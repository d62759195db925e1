"""Reading and writing elements at the positions that tensors give."""

from __future__ import annotations

from typing import Any

import tensorplay as tp
from tensorplay import _C
from tensorplay._C import Tensor
from tensorplay._families import shaped, update
from tensorplay._handlers import is_differentiated
from tensorplay._ops._common import require_same_dtype, with_size, wrap_dim
from tensorplay._ops.copies import fill
from tensorplay._ops.creation import _empty
from tensorplay._registry import op
from tensorplay._types import Ints, Number, Operand, Tensors


def index_shape(input: Tensor, indices: Tensors, dim: int) -> Ints:
    """The shape of ``input`` indexed along ``dim``, ``dim + 1``, ... by one tensor each."""
    shape = tuple(input.shape)
    if len(indices) == 1 and 0 not in shape:
        return shape[:dim] + tuple(indices[0].shape) + shape[dim + 1 :]
    shapes = [index.shape for index in indices]
    try:
        common = _C.broadcast(*shapes) if len(shapes) > 1 else shapes[0]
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
    return as_index(index if index.ndim else index.unsqueeze(0))


@op(method=True, strict_out=True)
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along a dim at the positions in a vector."""
    dim = wrap_dim(dim, input.shape)
    if input.ndim:
        return _index(input, (_index_vector(index),), dim, False)
    return _index(input.view(1), (_index_vector(index),), 0, False).view(())


def _at_least_1d(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim else tensor.view(1)


def chosen(reduce: str, names: dict[str, str]) -> str:
    if reduce not in names:
        raise RuntimeError(f"reduce must be one of {', '.join(names)}, but is {reduce!r}")
    return names[reduce]


def _require_room(size: int, index: Tensor, error: type[Exception]) -> None:
    """The kernels check positions, but do not run when their result is empty."""
    if not size and index.numel():
        raise error(f"{index.numel()} indices are out of bounds for a dimension with size 0")


def slice_arguments(input: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[int, Tensor]:
    """The checked dim and index for writing each slice of ``source`` where the index says."""
    dim, index = wrap_dim(dim, input.shape), _index_vector(index)
    require_same_dtype(input, source)
    if (source.shape or (1,)) != with_size(input.shape or (1,), dim, len(index)):
        raise RuntimeError(
            f"a source of shape {tuple(source.shape)} does not suit {len(index)} indices into "
            f"dim {dim} of shape {tuple(input.shape)}"
        )
    _require_room(input.size(dim) if input.ndim else 1, index, IndexError)
    return dim, index


@op(method=True, inplace=True, prepares=_index_put)
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Any:
    """Add ``alpha`` times each slice of ``source`` along a dim, where ``index`` says."""
    dim, index = slice_arguments(input, dim, index, source)
    values = source if alpha == 1 else source * as_value(alpha, source)
    return _at_least_1d(input), (index,), values, dim, False, "sum"


@op(method=True, inplace=True, prepares=_index_put, autocast="promote")
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    """Write each slice of ``source`` along a dim, where ``index`` says."""
    if (
        input.ndim
        and source.ndim
        and (input.ndim != source.ndim or source.size(dim) != index.numel())
    ):
        raise IndexError(
            f"a source of shape {tuple(source.shape)} does not suit {index.numel()} indices into "
            f"dim {dim} of shape {tuple(input.shape)}"
        )
    dim, index = slice_arguments(input, dim, index, source)
    return _at_least_1d(input), (index,), source, dim, False, "assign"


def unaliased(source: Tensor, target: Tensor) -> Tensor:
    """A copy if it shares memory with the target, which is about to be written."""
    return source.clone() if _C.memory_overlap(source, target) else source


def as_value(value: Operand, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        return fill.inplace(_empty((), None, like.dtype, like.device), value)
    if value.ndim:
        raise RuntimeError(
            f"the value must be a 0-dimensional tensor, but has shape {tuple(value.shape)}"
        )
    if value.is_complex() and not like.is_complex():
        raise RuntimeError(f"a {value.dtype} value cannot be converted to {like.dtype}")
    if value.is_floating_point() and not (like.is_floating_point() or like.is_complex()):
        # As a number, so that one which does not fit is refused.
        return (
            as_value(value.item(), like) if value.is_cpu and not value._handler else value.to(like)
        )
    return value.to(like)


@op(method=True, inplace=True, prepares=_index_put)
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Any:
    """Set the slices along a dim, at the positions in a vector, to one value."""
    if index.ndim > 1:
        raise RuntimeError(f"the index must be a vector, but has shape {tuple(index.shape)}")
    dim, index = wrap_dim(dim, input.shape), _at_least_1d(as_index(index, IndexError))
    input, values = _at_least_1d(input), as_value(value, input)
    if is_differentiated(values) and index.numel():
        # A position that is listed twice is still filled once, so only one of them has a gradient.
        order = tp.arange(len(index), device=index.device)
        last = _index_put(order.new_zeros(input.size(dim)), (index,), order, 0, True, "assign")
        values = values.where(_index(last, (index,), 0, True) == order, values.detach())
        values = values.view(-1, *(1,) * (input.ndim - 1 - dim))
    return input, (index,), values, dim, True, "assign"


def _flat_positions(input: Tensor, index: Tensor) -> tuple[Tensor, Tensors]:
    """A view of the input, and indices into it for positions that count in row-major order."""
    if index.dtype is not tp.int64:
        raise RuntimeError(f"expected an index of dtype int64, but got {index.dtype}")
    if _C.can_view(input, (input.numel(),)):
        return input.view(input.numel()), (index,)
    return input, _unravel(index, input.shape)


def _unravel(index: Tensor, shape: Ints) -> Tensors:
    """The first is left as large as it comes, so that indexing with it finds what is too large."""
    indices = []
    for size in shape[:0:-1]:
        indices.append(index % size)
        index = index // size
    return index, *indices[::-1]


@op()
def unravel_index(indices: Tensor, shape: Ints) -> Tensors:
    """For positions that count in row-major order, the position along each dim."""
    if indices.is_floating_point() or indices.is_complex() or indices.dtype is tp.bool:
        raise TypeError(f"expected integer indices, but got {indices.dtype}")
    if min(shape, default=0) < 0:
        raise ValueError(f"the shape cannot have negative sizes, but is {shape}")
    return _unravel(indices.long(), (1, *shape))[1:]


@op(method=True, strict_out=True)
def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at positions that count in row-major order."""
    if 16 * index.numel() >= input.numel():  # a copy then costs less than dividing the positions
        input = input.contiguous()
    return _index(*_flat_positions(input, index), 0, True)


@op(method=True, inplace=True, prepares=_index_put)
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    """The reverse of ``take``: write, or add, ``source`` at those positions."""
    require_same_dtype(input, source)
    if index.numel() != source.numel():
        raise IndexError(f"got {index.numel()} positions, but {source.numel()} values")
    _require_room(input.numel(), index, IndexError)
    view, indices = _flat_positions(input, index.reshape(-1))
    return view, indices, source.reshape(-1), 0, True, "sum" if accumulate else "assign"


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


@_scatter.joint_vjp("input", "src")
def _scatter_gradients(
    grad: Tensor, dim: int, index: Tensor, reduce: str, needs: tuple[bool, bool]
) -> tuple[Tensor | None, Tensor | None]:
    if reduce not in ("assign", "sum"):
        raise NotImplementedError("'multiply' has no derivative here; use scatter_reduce")
    to_src = _gather(grad, dim, index) if needs[1] else None
    if needs[0] and reduce == "assign":
        grad = _scatter(grad, dim, index, grad.new_zeros(()).expand(index.shape), "assign")
    return grad if needs[0] else None, to_src


@op(shaped(lambda input, dim, index: (index.shape, input.dtype)))
def _gather_sparsely(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """``_gather``, with a sparse gradient."""
    return _gather(_at_least_1d(input), dim, _at_least_1d(index)).view(index.shape)


def _sparse_gradient(grad: Tensor, input_shape: Ints, dim: int, index: Tensor) -> Tensor:
    positions = list(_unravel(tp.arange(index.numel(), device=grad.device), index.shape or (1,)))
    positions[dim] = index.reshape(-1)
    indices = tp.stack(positions)[: len(input_shape)]
    return tp.sparse_coo_tensor(indices, grad.reshape(-1), input_shape)


_gather_sparsely.vjp(input=_sparse_gradient)


@op(method=True, strict_out=True)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """For each position of ``index``, the element of ``input`` there, moved along ``dim`` to it."""
    dim = wrap_dim(dim, input.shape)
    _check_gather(input, dim, index)
    if not index.numel() and index.ndim != input.ndim:
        return input.reshape(-1)[:0].view(index.shape).clone()
    if sparse_grad:
        return _gather_sparsely(input, dim, as_index(index))
    if input.ndim and index.ndim:
        return _gather(input, dim, as_index(index))
    return _gather(_at_least_1d(input), 0, _at_least_1d(as_index(index))).view(index.shape)


@op(method=True)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """``gather``, with the other dims broadcast. With no dim, both count as flat."""
    if indices.dtype is not tp.int64:
        raise RuntimeError(f"expected indices of dtype int64, but got {indices.dtype}")
    if dim is None:
        return gather(input.reshape(-1), 0, indices.reshape(-1))
    if input.ndim != indices.ndim:
        raise RuntimeError(
            f"expected as many dims in the indices as in the input, but got shapes "
            f"{tuple(indices.shape)} and {tuple(input.shape)}"
        )
    size = input.size(dim)
    shape = _C.broadcast(with_size(input.shape, dim, indices.size(dim)), indices.shape)
    wrapped = indices.add(indices < 0, alpha=size)
    return gather(input.expand(with_size(shape, dim, size)), dim, wrapped.expand(shape))


def scatter_arguments(
    input: Tensor, dim: int, index: Tensor, src: Operand, reduce: str
) -> tuple[Any, ...]:
    dim = wrap_dim(dim, input.shape)
    _check_gather(input, dim, index)
    _require_room(input.numel(), index, RuntimeError)
    if not isinstance(src, Tensor):
        src = input.new_full((), src).expand(index.shape)
    require_same_dtype(input, src)
    index, src = _at_least_1d(as_index(index)), _at_least_1d(src)
    if not index.numel():
        index = index.view((0,) * max(input.ndim, 1))
        src = src.reshape(-1)[:0].view(index.shape)
    if src.shape == index.shape:
        return _at_least_1d(input), dim, index, src, reduce
    if src.ndim != index.ndim or any(a > b for a, b in zip(index.shape, src.shape, strict=True)):
        raise RuntimeError(
            f"an index of shape {tuple(index.shape)} does not fit a src of shape {tuple(src.shape)}"
        )
    return _at_least_1d(input), dim, index, src[tuple(map(slice, index.shape))], reduce


@op(method=True, inplace=True, prepares=_scatter)
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
) -> Any:
    """The reverse of ``gather``: write ``src``, or a number, at the positions ``index`` gives.

    With ``reduce``, "add" or "multiply" it into what is there.
    """
    if (src is None) == (value is None):
        raise TypeError("expected exactly one of 'src' and 'value'")
    kind = "assign" if reduce is None else chosen(reduce, {"add": "sum", "multiply": "prod"})
    return scatter_arguments(input, dim, index, value if src is None else src, kind)


@op(method=True, inplace=True, prepares=_scatter)
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    """``scatter``, adding to what is there."""
    return scatter_arguments(input, dim, index, src, "sum")
