"""How a primitive runs on a whole batch: by its family, by the tables here, or by its own rule.

A rule gets the handler, the op and its arguments, as one sample sees them, and returns what that
sample should see. NotImplemented leaves the op to its decomposition, and then to a loop.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tensorplay as tp
from tensorplay import _C
from tensorplay._C import Op, Tensor, payloads, wrap_like
from tensorplay._families import EMPTY_MEANS_NONE, FIRST_IS_CONDITION
from tensorplay._ops._common import wrap_dim
from tensorplay._ops.views import _view
from tensorplay._transforms.base import map_results
from tensorplay._types import Ints

if TYPE_CHECKING:
    from tensorplay._transforms.batching import Batching

Rule = Callable[..., Any]
#: Filled as ops are met.
rules: dict[Op[Any], Rule] = {}
_named: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    def declare(function: Rule) -> Rule:
        _named.update(dict.fromkeys(names.split(), function))
        return function

    return declare


def find(op: Op[Any]) -> Rule:
    from tensorplay._transforms import batching_layers  # noqa: F401

    assert op.family
    if op.family.name == "opaque":
        return left_to_engine
    if op.mutates:
        found: Rule = left_to_engine
    elif "state" in op.parameters:
        found = sampler
    elif op.name in _named or op is not op.functional:
        found = _named.get(op.name, _no_rule)
    else:
        found = {"pointwise": _pointwise, "reduction": _reduction}.get(op.family.name, _no_rule)
    rules[op] = found
    return found


def _no_rule(*args: Any) -> Any:
    return NotImplemented


def left_to_engine(*args: Any) -> Any:
    """Custom ops, and ops that write to several arguments, first come apart into other calls."""
    return NotImplemented


def aligned(batch: Batching, value: Any, rank: int) -> Any:
    """What broadcasts in the whole batch as ``value`` does among tensors of that rank."""
    if not isinstance(value, Tensor) or value._handler is not batch:
        return value
    missing = rank - value.ndim
    if missing <= 0:
        return value._payload
    return _view(value._payload, (batch.size, *(1,) * missing, *value.shape))


@rule("complex")
def _pointwise(batch: Batching, op: Op[Any], *args: Any) -> Any:
    rank, least = 0, 1 << 30
    for arg in args:
        if isinstance(arg, Tensor):
            ndim = arg.ndim
            if ndim > rank:
                rank = ndim
            if ndim < least and arg._handler is batch:
                least = ndim
    if not least:
        args = _promoted(op, args)
    inner = payloads(batch, args) if least == rank else [aligned(batch, x, rank) for x in args]
    result = op.redispatch(*inner)
    return wrap_like(batch, result, result, 1)


def _promoted(op: Op[Any], args: tuple[Any, ...]) -> tuple[Any, ...]:
    """0-d tensors count for less in promotion, which they would not with the batch dim."""
    flags = op.family.option if op.family and op.family.name == "pointwise" else None
    first = 1 if flags and flags & FIRST_IS_CONDITION else 0
    tensors = [arg for arg in args[first:] if isinstance(arg, Tensor)]
    if flags is None or all(each.dtype is tensors[0].dtype for each in tensors):
        return args
    dtype = _C.result_dtype(*tensors)
    return *args[:first], *(x.to(dtype) if isinstance(x, Tensor) else x for x in args[first:])


def _reduction(
    batch: Batching, op: Op[Any], input: Tensor, dim: Any, keepdim: bool, *rest: Any
) -> Any:
    assert op.family
    inner, shape = input._payload, input.shape
    dims = (dim,) if isinstance(dim, int) else dim
    if dims and shape:
        moved = [wrap_dim(each, shape) + 1 for each in dims]
        return batch.lift(op.redispatch(inner, moved if dims is dim else moved[0], keepdim, *rest))
    if dims == () and op.family.option & EMPTY_MEANS_NONE:
        return batch.lift(op.redispatch(inner, dim, keepdim, *rest))
    for each in dims or ():
        wrap_dim(each, shape)
    rows = inner if len(shape) == 1 else inner.reshape(batch.size, input.numel())
    result = op.redispatch(rows, 1, False, *rest)
    return batch.lift(result.view(batch.size, *(1,) * len(shape)) if keepdim else result)


_DIM_NAMES = frozenset(("dim", "dim0", "dim1", "dim2", "dimension", "dims"))


@functools.cache
def _dim_places(op: Op[Any]) -> tuple[int, ...]:
    return tuple(at for at, name in enumerate(op.parameters) if name in _DIM_NAMES)


def _checked(op: Op[Any], args: tuple[Any, ...]) -> None:
    """The batch dim could make a tensor with too few dims pass."""
    if op.family and callable(op.family.option):
        op.family.option(*args)


@rule("""
    _alias detach fill fill_ transpose select slice split_with_sizes unbind diagonal unfold
    view_as_real view_as_complex _view_dtype frexp _triangle
    _softmax _softmax_backward _log_softmax _log_softmax_backward
    _cumsum _cumprod _logcumsumexp _cummax _cummin _linear_scan _sort _topk _index_at_rank
    _gather _scatter _scatter_nonlinear _fft_complex _fft_from_real _fft_to_real
    _binary_cross_entropy _floored _root_of_square _standard_gamma_grad _dirichlet_grad
    _require_within _check_weights _require_success
    _cholesky _ldl_factor _lu_factor _row_order _eigh _eig _svd _matrix_exp geqrf _qr
""")
def leading(batch: Batching, op: Op[Any], *args: Any) -> Any:
    """For ops that take any leading dims, the same in all tensors. Named dims move on by one."""
    _checked(op, args)
    inner: list[Any] = [batch.whole(arg) if isinstance(arg, Tensor) else arg for arg in args]
    shape, places = args[0].shape, _dim_places(op)
    for at in places:
        dim = inner[at]
        is_one = isinstance(dim, int)
        inner[at] = wrap_dim(dim, shape) + 1 if is_one else [wrap_dim(d, shape) + 1 for d in dim]
    if shape or not places:
        return batch.lift(op.redispatch(*inner))
    # A 0-d tensor takes dim 0, as if it had one element along it.
    models = batch._on_meta(op, args)
    result = op.redispatch(*(x.unsqueeze(1) if isinstance(x, Tensor) else x for x in inner))
    if isinstance(result, Tensor):
        return batch.lift(result.view(batch.size, *models.shape))
    return batch.lift([x.view(batch.size, *m.shape) for x, m in zip(result, models, strict=True)])


_CORE_RANKS = {"pivots": 1, "tau": 1, "atol": 1, "rtol": 1}


@rule("""
    _solve_triangular _cholesky_solve _ldl_solve _lu_solve _solve _det _slogdet _lstsq _pinv
    _householder_product _apply_reflectors
""")
def _systems(batch: Batching, op: Op[Any], *args: Any) -> Any:
    """For ops on several stacks of matrices, whose leading dims broadcast."""
    _checked(op, args)
    depths = {
        at: arg.ndim - _CORE_RANKS.get(op.parameters[at], 2)
        for at, arg in enumerate(args)
        if isinstance(arg, Tensor)
    }
    inner, most = list(args), max(depths.values())
    for at, depth in depths.items():
        inner[at] = batch.whole(args[at])[(slice(None), *(None,) * (most - depth))]
    # A result that was not asked for is an empty vector.
    return map_results(
        lambda x: x if batch.size and x.shape == (0,) else batch.lift(x), op.redispatch(*inner)
    )


def fold(batch: Batching, tensor: Tensor) -> Tensor:
    """With the batch merged into dim 0."""
    return batch.whole(tensor).flatten(0, 1)


def unfold(batch: Batching, result: Any, length: int) -> Any:
    return batch.lift(map_results(lambda x: _view(x, (batch.size, length, *x.shape[1:])), result))


@rule("""
    _cross_entropy _cross_entropy_backward _to_patches _from_patches
    _grid_sample _grid_sample_backward
""")
def folded(batch: Batching, op: Op[Any], *args: Any) -> Any:
    """For ops whose tensors and results all run over independent samples along dim 0."""
    inner = [fold(batch, arg) if isinstance(arg, Tensor) else arg for arg in args]
    return unfold(batch, op.redispatch(*inner), len(args[0]))


@rule("_view")
def _reshaped(batch: Batching, op: Op[Any], input: Tensor, size: Ints) -> Any:
    if not batch.size:
        size = batch._on_meta(op, (input, size)).shape
    return batch.lift(op(input._payload, (batch.size, *size)))


@rule("expand")
def _expand(batch: Batching, op: Op[Any], input: Tensor, size: Ints) -> Any:
    if len(size) < input.ndim or -1 in size[: len(size) - input.ndim]:
        batch._on_meta(op, (input, size))
    return batch.lift(op(aligned(batch, input, len(size)), (batch.size, *size)))


@rule("permute")
def _permute(batch: Batching, op: Op[Any], input: Tensor, dims: Ints) -> Any:
    return batch.lift(op(input._payload, (0, *(wrap_dim(dim, input.shape) + 1 for dim in dims))))


@rule("unsqueeze")
def _unsqueeze(batch: Batching, op: Op[Any], input: Tensor, dim: int) -> Any:
    return batch.lift(op(input._payload, wrap_dim(dim, (*input.shape, 1)) + 1))


@rule("squeeze")
def _squeeze(batch: Batching, op: Op[Any], input: Tensor, dim: Ints | None) -> Any:
    shape = input.shape
    dims = [wrap_dim(each, shape) + 1 for each in (range(len(shape)) if dim is None else dim)]
    return batch.lift(op(input._payload, dims if shape else ()))


@rule("_restride")
def _restride(
    batch: Batching, op: Op[Any], input: Tensor, size: Ints, stride: Ints, shift: int
) -> Any:
    inner = input._payload
    steps = [step for length, step in zip(input.shape, input.stride(), strict=True) if length > 1]
    if batch.size > 1 and 0 < inner.stride(0) < max(steps, default=0):
        raise RuntimeError(
            "vmap: calling as_strided is not supported unless the mapped dim is the outermost in "
            f"memory, but the strides are {inner.stride()} with that dim first"
        )
    return batch.lift(op(inner, (batch.size, *size), (inner.stride(0), *stride), shift))


def _with_batch_stride(size: Ints, stride: Ints | None) -> Ints | None:
    if stride is None:
        return None
    span = 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=False))
    return span if math.prod(size) else 1, *stride


@rule("_convert _empty_like")
def _convert(batch: Batching, op: Op[Any], input: Tensor, stride: Any, *rest: Any) -> Any:
    return batch.lift(op(input._payload, _with_batch_stride(input.shape, stride), *rest))


@rule("_new_empty")
def _new_empty(
    batch: Batching, op: Op[Any], input: Tensor, size: Ints, stride: Any, *rest: Any
) -> Any:
    strides = _with_batch_stride(size, stride)
    return batch.lift(op(input._payload, (batch.size, *size), strides, *rest))


@rule("copy copy_")
def _copy(batch: Batching, op: Op[Any], input: Tensor, src: Tensor) -> Any:
    if src.ndim > input.ndim:
        batch._on_meta(op, (input, src))
    if op is not op.functional and not batch.owns(input):
        batch.join_batch(input)
    return batch.lift(op(batch.whole(input), aligned(batch, src, input.ndim)))


@rule("cat")
def _cat(batch: Batching, op: Op[Any], tensors: tuple[Tensor, ...], dim: int) -> Any:
    parts = [each for each in tensors if each.shape != (0,)]
    if not parts or not parts[0].ndim:
        batch._on_meta(op, (tensors, dim))
    moved = wrap_dim(dim, parts[0].shape) + 1 if parts else 1
    result = op([batch.whole(each) for each in parts or tensors], moved)
    if 0 < len(parts) < len(tensors):
        result = result.to(functools.reduce(tp.promote_types, (each.dtype for each in tensors)))
    return batch.lift(result)


def _later_runs(runs: Ints) -> Ints:
    return tuple(value + (at % 4 == 0) for at, value in enumerate(runs))


@rule("_splice")
def _splice(batch: Batching, op: Op[Any], input: Tensor, runs: Ints, *rest: Any) -> Any:
    return batch.lift(op(input._payload, _later_runs(runs), *rest))


@rule("_splice_backward")
def _splice_backward(batch: Batching, op: Op[Any], grad: Tensor, runs: Ints, shape: Ints) -> Any:
    return batch.lift(op(grad._payload, _later_runs(runs), (batch.size, *shape)))


def sampler(batch: Batching, op: Op[Any], *args: Any) -> Any:
    """For every op that draws from a generator, whether or not an argument is batched."""
    assert op.family
    if batch.randomness == "error":
        raise RuntimeError(
            "vmap: this op draws random numbers, which the randomness error mode forbids; pass "
            "randomness='different' or 'same' to vmap, or draw them outside it"
        )
    if op is not op.functional:
        return NotImplemented
    first, *rest, state = args
    is_overwritten = op.family.name == "overwrite"
    if batch.randomness == "same":
        if is_overwritten and batch.owns(first):
            first = tp.empty(first.shape, dtype=first.dtype, device=first.device)
        if any(map(batch.owns, (first, *rest))):
            raise RuntimeError(
                "vmap: randomness='same' is not supported when the distribution's parameters are "
                "batched; pass randomness='different'"
            )
        return op.redispatch(first, *rest, state)
    whole = batch.whole(first)
    if op.name == "_randperm":
        return batch.loop(op, args)
    if op.name == "_multinomial":
        return unfold(batch, op(whole.flatten(0, 1), *rest, state), len(first))
    if is_overwritten:
        whole, rest = whole.new_empty(whole.shape), [aligned(batch, x, first.ndim) for x in rest]
    else:
        rest = [batch.whole(x) if isinstance(x, Tensor) else x for x in rest]
    return batch.lift(op.redispatch(whole, *rest, state))
