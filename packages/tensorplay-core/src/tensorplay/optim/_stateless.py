"""Running an optimizer on parameters and state that are not its own."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tensorplay import Tensor
from tensorplay.optim.optimizer import Optimizer, StateDict


@contextlib.contextmanager
def swap_in_optimizer_params_and_state(
    optimizer: Optimizer, swapin_parameters: dict[str, Tensor], swapin_optim_state: StateDict
) -> Iterator[None]:
    """Within the block, the optimizer works on these parameters and this state dict.

    The parameters replace its own in order. Steps update the given tensors in place; any other
    change to the state or the options is dropped at the end.
    """
    if not optimizer.state:
        raise RuntimeError("swapping requires initialized optimizer state; take a step first")
    if not {"state", "param_groups"} <= swapin_optim_state.keys():
        raise RuntimeError(f"expected a state dict, but got the keys {list(swapin_optim_state)}")
    groups, saved = optimizer.param_groups, swapin_optim_state["param_groups"]
    ours, theirs = ([len(group["params"]) for group in side] for side in (groups, saved))
    if ours != theirs or sum(ours) != len(swapin_parameters):
        raise RuntimeError(
            f"the optimizer has groups of sizes {ours}, but got {len(swapin_parameters)} "
            f"parameters and a state dict with groups of sizes {theirs}"
        )
    keys = (key for group in saved for key in group["params"])
    parameters = dict(zip(keys, swapin_parameters.values(), strict=True))
    if unknown := [key for key in swapin_optim_state["state"] if key not in parameters]:
        raise RuntimeError(f"the state dict has state for {unknown}, which are in no group")
    state: defaultdict[Any, Any] = defaultdict(dict)
    state.update({parameters[k]: dict(value) for k, value in swapin_optim_state["state"].items()})
    own_state, own_groups = optimizer.state, [dict(group) for group in groups]
    try:
        optimizer.state = state
        for group, options in zip(groups, saved, strict=True):
            group.update(options, params=[parameters[key] for key in options["params"]])
        yield
    finally:
        optimizer.state = own_state
        for group, options in zip(groups, own_groups, strict=False):
            group.clear()
            group.update(options)
