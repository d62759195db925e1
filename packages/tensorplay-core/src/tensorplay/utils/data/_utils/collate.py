"""Collation: turning a list of samples into a batch."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import tensorplay as tp
from tensorplay import Tensor
from tensorplay.utils.data._utils import worker

_Table = dict[Any, Callable[..., Any]]

default_collate_err_msg_format = (
    "default_collate: batch must contain tensors, numpy arrays, numbers, dicts or lists; found {}"
)


def _is_numpy(value: Any, *kinds: str) -> bool:
    numpy = sys.modules.get("numpy")  # if it is not loaded, nothing is an array
    return numpy is not None and any(isinstance(value, getattr(numpy, kind)) for kind in kinds)


def _refilled(model: Any, values: Any) -> Any:
    """A container like the model, for a dict or list of new values. Tuples become lists."""
    kind = type(model)
    if kind is dict or kind is list:
        return values
    if isinstance(model, tuple):
        return kind(*values) if hasattr(model, "_fields") else values
    try:
        if not isinstance(model, MutableMapping | MutableSequence):
            return kind(values)
        twin = copy.copy(model)  # which keeps any other attributes
        for key, value in values.items() if isinstance(values, dict) else enumerate(values):
            twin[key] = value
        return twin
    except TypeError:  # such as a range
        return values


def _map_items(function: Callable[[Any], Any], data: Any) -> Any:
    """A container with the function applied to each item. Anything else comes back as it is."""
    if isinstance(data, Mapping):
        return _refilled(data, {key: function(data[key]) for key in data})
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return _refilled(data, [function(item) for item in data])
    return data


def default_convert(data: Any) -> Any:
    """One sample with its NumPy arrays and numbers, however nested, turned into tensors."""
    if _is_numpy(data, "ndarray", "generic"):
        return data if data.dtype.kind in "SUO" else tp.as_tensor(data)
    return _map_items(default_convert, data)


def collate(batch: Any, *, collate_fn_map: _Table | None = None) -> Any:
    """Collate by the table's function for the samples' type, or item by item for containers."""
    first = batch[0]
    if collate_fn_map is not None:
        if function := collate_fn_map.get(type(first)):
            return function(batch, collate_fn_map=collate_fn_map)
        for kind, function in collate_fn_map.items():
            if isinstance(first, kind):
                return function(batch, collate_fn_map=collate_fn_map)
    if isinstance(first, Mapping):
        columns: Any = {key: [sample[key] for sample in batch] for key in first}
        return _refilled(
            first, {key: collate(columns[key], collate_fn_map=collate_fn_map) for key in columns}
        )
    if isinstance(first, Sequence) and not isinstance(first, str):
        if len(lengths := set(map(len, batch))) > 1:
            raise RuntimeError(
                "each element in list of batch should be of equal size, but they have "
                f"{sorted(lengths)} items"
            )
        columns = zip(*batch, strict=True)
        return _refilled(first, [collate(each, collate_fn_map=collate_fn_map) for each in columns])
    # NumPy's types are not in the table, so that this module need not import it.
    if _is_numpy(first, "ndarray"):
        return collate_numpy_array_fn(batch, collate_fn_map=collate_fn_map)
    if _is_numpy(first, "number", "bool_"):
        return collate_numpy_scalar_fn(batch)
    raise TypeError(default_collate_err_msg_format.format(type(first)))


def _is_plain(tensor: Any) -> bool:
    """Whether it is nothing but values in host memory."""
    return (
        type(tensor) is Tensor
        and tensor._handler is None
        and not tensor.requires_grad
        and tensor.is_cpu
    )


def _shared_batch(count: int, sample: Tensor) -> Tensor | None:
    """In a worker, room for a large batch that reaches the parent without another copy."""
    if worker._segments is None or not sample.ndim or not _is_plain(sample):
        return None
    return worker._segments.empty((count, *sample.shape), sample.dtype)


def _are_alike(batch: Sequence[Any]) -> bool:
    kind, shape, dtype = type(batch[0]), batch[0].shape, batch[0].dtype
    return all(type(each) is kind and each.shape == shape and each.dtype == dtype for each in batch)


def collate_tensor_fn(batch: Any, *, collate_fn_map: _Table | None = None) -> Tensor:
    """Stack tensors."""
    out = _shared_batch(len(batch), batch[0])
    if out is None or not _are_alike(batch) or not all(map(_is_plain, batch)):
        return tp.stack(batch)
    tp.cat(batch, out=out.flatten(0, 1))
    return out


def collate_numpy_array_fn(batch: Any, *, collate_fn_map: _Table | None = None) -> Any:
    """Stack arrays into a tensor."""
    import numpy as np

    first = batch[0]
    if first.dtype.kind in "SUO":
        raise TypeError(default_collate_err_msg_format.format(first.dtype))
    sample = tp.as_tensor(first)
    replaced = (collate_fn_map or {}).get(Tensor) is not collate_tensor_fn
    if replaced or not first.ndim or not sample.is_cpu or not _are_alike(batch):
        return collate([tp.as_tensor(each) for each in batch], collate_fn_map=collate_fn_map)
    if (out := _shared_batch(len(batch), sample)) is None:
        out = sample.new_empty((len(batch), *first.shape))
    np.concatenate(batch, out=out.flatten(0, 1).numpy())
    return out


def collate_numpy_scalar_fn(batch: Any, *, collate_fn_map: _Table | None = None) -> Tensor:
    """NumPy numbers as a tensor of their dtype."""
    if len(set(map(type, batch))) == 1:
        return tp.as_tensor(sys.modules["numpy"].array(batch))
    return tp.as_tensor(batch)


def collate_float_fn(batch: Any, *, collate_fn_map: _Table | None = None) -> Tensor:
    """Python floats as a float64 tensor."""
    return tp.tensor(batch, dtype=tp.float64)


def collate_int_fn(batch: Any, *, collate_fn_map: _Table | None = None) -> Tensor:
    """Python integers, or booleans, as a tensor."""
    return tp.tensor(batch)


def collate_str_fn(batch: Any, *, collate_fn_map: _Table | None = None) -> Any:
    """Strings stay as they are."""
    return batch


default_collate_fn_map: _Table = {
    Tensor: collate_tensor_fn,
    float: collate_float_fn,
    int: collate_int_fn,
    str: collate_str_fn,
    bytes: collate_str_fn,
}


def default_collate(batch: Any) -> Any:
    """A batch with the samples' structure, whose tensors have a new first dim across the samples.

    Add to ``default_collate_fn_map`` to teach it another type.
    """
    return collate(batch, collate_fn_map=default_collate_fn_map)
