"""The options of ``functional.linear_cross_entropy``."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tensorplay._types import DType


@dataclass
class LinearCrossEntropyOptions:
    """How ``linear_cross_entropy`` splits the batch, to hold only some logits at a time.

    Attributes:
        allow_retain_graph: A second backward pass works whether or not this asks for it.
        batch_chunk_size: The rows in a chunk. It overrides ``chunking_method``.
        chunking_method: "aspect_ratio" gives a chunk's logits the memory of the input, and
            "aspect_ratio:N" an Nth of it; "auto" allows at least 4M logits; None is one chunk.
        acc_policy: Every policy is served as "accurate": all sums are in ``acc_dtype``.
        acc_dtype: The dtype to compute in, if wider than float32 and the input's.
    """

    allow_retain_graph: bool = False
    batch_chunk_size: int | None = None
    chunking_method: str | None = "auto"
    acc_policy: str = "auto"
    acc_dtype: DType | None = None

    def __post_init__(self) -> None:
        size, method = self.batch_chunk_size, self.chunking_method
        if size is not None and not (isinstance(size, int) and size > 0):
            raise ValueError(f"batch_chunk_size must be a positive int or None, but got {size!r}")
        if method is not None and not re.fullmatch(r"auto|aspect_ratio(:[1-9]\d*)?", method):
            raise ValueError(f"invalid chunking_method {method!r}")
        if self.acc_policy not in ("accurate", "balanced", "compact", "auto"):
            raise ValueError(f"invalid acc_policy {self.acc_policy!r}")
