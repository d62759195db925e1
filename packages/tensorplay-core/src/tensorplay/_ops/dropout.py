"""Dropout."""

from __future__ import annotations

import tensorplay as tp
from tensorplay._C import Tensor
from tensorplay._registry import op


@op(namespace="nn.functional")
def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zero each element with probability ``p``, and divide the rest by ``1 - p``."""
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not training or not p or not input.numel():
        return input
    kept = tp.empty_like(input).bernoulli_(1 - p).div_(1 - p) if p < 1 else input.new_zeros(())
    return input.mul_(kept) if inplace else input * kept
