"""``autocast`` with its device type fixed to "cpu"."""

from __future__ import annotations

from tensorplay import _dtypes, amp
from tensorplay._types import DType


class autocast(amp.autocast):
    """The older spelling of ``amp.autocast("cpu", ...)``."""

    def __init__(
        self, enabled: bool = True, dtype: DType = _dtypes.bfloat16, cache_enabled: bool = True
    ) -> None:
        super().__init__("cpu", dtype, enabled, cache_enabled)
