"""Paddle's files, which are plain pickles of NumPy arrays."""

from __future__ import annotations

from pickle import UnpicklingError
from typing import Any

import tensorplay as tp
from tensorplay_serialization._errors import CheckpointError, brief
from tensorplay_serialization._format import Format, LoadOptions
from tensorplay_serialization._pickles import arrays, reading
from tensorplay_serialization._pickles.known import Globals
from tensorplay_serialization._pickles.tensors import counts, expect
from tensorplay_serialization._source import Source


def _named_tensor(pair: Any) -> Any:
    """Paddle pickles a tensor as ``tuple((name, array))``."""
    if [type(item) for item in expect(pair, (tuple, list), "a tuple")] == [str, tp.Tensor]:
        return pair[1]
    return tuple(pair)


def _static_tensor(expression: Any, variables: Any = None) -> Any:
    """A static graph's tensor is pickled as ``eval("data", {"data": array})``."""
    if expression != "data" or type(variables) is not dict or list(variables) != ["data"]:
        raise UnpicklingError(f"the checkpoint asks for builtins.eval of {brief(expression)}")
    return variables["data"]


def _join_slices(state: dict[Any, Any]) -> None:
    try:
        for name, info in state.pop("UnpackBigParamInfor@@", {}).items():
            slices = [state.pop(expect(key, str, "a name")) for key in info["slices"]]
            state[name] = tp.cat(slices).view(counts(info["OriginShape"]))
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"the slices of a large array do not fit: {brief(error)}") from error


class Paddle(Format):
    name = "paddle"
    priority = 800  # two bytes are all that marks a pickle

    def matches(self, source: Source) -> bool:
        return source.head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")

    def load(self, source: Source, options: LoadOptions) -> Any:
        def convert(array: Any) -> Any:
            tensor = arrays.as_tensor(array)
            is_bfloat16 = tensor.dtype is tp.uint16
            return reading.placed(tensor.view(tp.bfloat16) if is_bfloat16 else tensor, options)

        known = Globals(options.restore, convert)
        known.add("builtins.tuple", tuple, _named_tensor)
        known.add("builtins.eval", _static_tensor, _static_tensor)
        unknown = None if options.weights_only else reading.imported
        loaded = reading.unpickle_safely(reading.Cursor(source), options, None, known, unknown)
        if isinstance(loaded, dict):
            loaded.pop("StructuredToParameterName@@", None)
            _join_slices(loaded)
        return loaded


FORMATS = (Paddle(),)
