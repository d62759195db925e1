"""``port_weights``: pair, plan, write, compare, and undo on failure."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tensorplay_interop._porting import comparing, pairing, planning
from tensorplay_interop._porting.comparing import Difference, Layout
from tensorplay_interop._porting.model import Model
from tensorplay_interop._porting.planning import Write
from tensorplay_interop._porting.report import PortReport, refusal
from tensorplay_interop._porting.seams import Seam, possible_seams
from tensorplay_interop.plugins import is_instance

_MAX_OPEN_SEAMS = 5  # each doubles the number of runs


def port_weights(
    source_model: Any,
    target_model: Any,
    example_input: Any = None,
    *,
    target_input: Any = None,
    names: Mapping[str, str] | None = None,
    skip: Collection[str] = (),
    reorder: Mapping[str, bool] | None = None,
    tolerance: float = 1e-4,
    narrow: bool = False,
) -> PortReport:
    """Give ``target_model`` the weights of ``source_model``, or raise ``PortError`` and leave it.

    A model is a PyTorch, TensorPlay or nnx module, a Paddle or Keras layer, or a linen module and
    its variables as a pair. Layers of one kind are paired by name if all their names agree, and
    otherwise by shape and order.

    Args:
        example_input: The source's input, or a tuple of its arguments. Both models are run on it
            in inference mode, and their outputs must agree.
        target_input: The target's input, if moving the example's channel or time axis is not it.
        names: The target's name for a layer, module or tensor of the source.
        skip: Layers, modules or tensors of either model to leave out.
        reorder: For a linear layer of the source next to a convolution, whether its features
            follow a flattened image whose channel axis moves. The example settles it otherwise.
        tolerance: How far outputs may differ; relative to the largest, where that exceeds 1.
        narrow: Let values be rounded to fit the target's dtype.
    """
    _check_options(names, skip, reorder, tolerance)
    if example_input is None and target_input is not None:
        raise ValueError("target_input needs an example_input for the source")
    inputs, target_inputs = comparing.arguments(example_input), comparing.arguments(target_input)
    source = _inspected(source_model, "source_model", inputs)

    def inputs_in(layout: Layout) -> tuple[Any, ...] | None:
        if inputs is None or target_inputs is not None:
            return target_inputs
        return tuple(Layout.of_input(source.layers).rearranged(x, layout) for x in inputs)

    # Only linen must run to be inspected, and this is its usual layout.
    usual = Layout(channels_last=True, time_major=False)
    target = _inspected(target_model, "target_model", inputs_in(usual))
    pairs, notes = pairing.pair_layers(source, target, names or {}, skip)
    settings = pairing.differing_settings(pairs)
    choices = _choices(possible_seams(pairs, target.layers), reorder or {}, inputs is not None)
    chosen, largest = choices[0], None
    writes, omissions = planning.plan(pairs, chosen, narrow)

    if inputs is not None:
        expected = comparing.tensors_in(source.run(inputs))
        arguments = inputs_in(Layout.of_input(target.layers)) or ()
        trials: list[Difference] = []
        for choice in choices:
            with _on_trial(planning.plan(pairs, choice, narrow)[0] if trials else writes):
                actual = comparing.tensors_in(target.run(arguments))
            trials.append(comparing.difference(expected, actual, pairs, tolerance))
        failed, largest = best = min(trials)
        if failed:
            verdict = f"the outputs would differ by {largest:.1e}; the tolerance is {tolerance:g}"
            raise refusal([verdict, *(settings or [_USUAL_CAUSES])])
        if index := trials.index(best):
            writes, omissions = planning.plan(pairs, choices[index], narrow)
        if len(expected) != len(actual):
            counts = f"the source gives {len(expected)} outputs and the target {len(actual)}"
            notes.append(f"{counts}: compared the first {min(len(expected), len(actual))}")
    elif settings:
        warnings.warn(f"the models' outputs will differ: {'; '.join(settings)}", stacklevel=2)

    with _on_trial(writes) as undo:
        undo.pop_all()
    entries = tuple(write.entry for write in writes)
    return PortReport(entries, (*notes, *omissions, *settings), largest)


_USUAL_CAUSES = "check padding and activations, and use names if the layers' orders differ"


def _check_options(names: object, skip: object, reorder: object, tolerance: float) -> None:
    for option, value, kind in (("names", names, str), ("reorder", reorder, bool)):
        if value is not None and not (
            isinstance(value, Mapping)
            and all(isinstance(k, str) and isinstance(v, kind) for k, v in value.items())
        ):
            raise TypeError(f"{option} must be a dict from str to {kind.__name__}, not {value!r}")
    if isinstance(skip, str) or not isinstance(skip, Collection):
        raise TypeError(f"skip must be a list of names, not {skip!r}")
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be finite and at least 0, not {tolerance}")


def _inspected(value: Any, argument: str, inputs: tuple[Any, ...] | None) -> Model:
    model: Model
    head = value[0] if isinstance(value, tuple) and len(value) == 2 else None
    # Keras goes first, as its layers are also modules of its backend.
    if is_instance(value, "keras", "Layer"):
        from tensorplay_interop._porting.keras import KerasModel

        model = KerasModel(value)
    elif is_instance(value, "tensorplay.nn", "Module") or is_instance(value, "torch.nn", "Module"):
        from tensorplay_interop._porting.torch import TorchModel

        ours = is_instance(value, "tensorplay.nn", "Module")
        model = TorchModel(value, "tensorplay" if ours else "torch")
    elif is_instance(value, "paddle.nn", "Layer"):
        from tensorplay_interop._porting.paddle import PaddleModel

        model = PaddleModel(value)
    elif is_instance(value, "flax.nnx", "Module"):
        from tensorplay_interop._porting.flax import NnxModel

        model = NnxModel(value)
    elif is_instance(head, "flax.linen", "Module"):
        from tensorplay_interop._porting.flax import LinenModel

        model = LinenModel(head, value[1], inputs)
    else:
        raise TypeError(
            f"{argument} must be a PyTorch, TensorPlay, Paddle, Keras or nnx model, or a linen "
            f"(module, variables) pair, not {type(value).__name__}"
        )
    model.add_unclaimed()
    return model


def _choices(seams: list[Seam], reorder: Mapping[str, bool], can_run: bool) -> list[list[Seam]]:
    """The sets of seams that may be the real one, the likeliest first."""
    if strays := set(reorder) - {seam.linear.name for seam in seams}:
        reason = "is not a linear layer beside a convolution whose channel axis moves"
        raise refusal([f"reorder: {name!r} {reason}" for name in sorted(strays)])
    undecided = [seam for seam in seams if seam.linear.name not in reorder]
    if len(undecided) > (_MAX_OPEN_SEAMS if can_run else 0):
        remedy = "pass" if can_run else "pass example_input, or"
        raise refusal(
            [
                f"{seam.linear} may need its {seam}; "
                f"{remedy} reorder={{{seam.linear.name!r}: True}} or False"
                for seam in undecided
            ]
        )
    certain = [seam for seam in seams if reorder.get(seam.linear.name)]
    switches = itertools.product((True, False), repeat=len(undecided))
    return [[*certain, *itertools.compress(undecided, on)] for on in switches]


@contextlib.contextmanager
def _on_trial(writes: list[Write]) -> Iterator[contextlib.ExitStack]:
    """Write, and put the old values back afterwards unless the stack is emptied."""
    with contextlib.ExitStack() as undo:
        for write in writes:
            old = write.variable.read().copy()
            write.variable.set(write.value)
            undo.callback(write.variable.set, old)
        yield undo
