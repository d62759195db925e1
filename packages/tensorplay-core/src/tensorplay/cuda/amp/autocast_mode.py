"""``autocast`` with its device type fixed to "cuda"."""

from __future__ import annotations

import functools

from tensorplay import _dtypes, amp
from tensorplay._types import DType


class autocast(amp.autocast):
    """The older spelling of ``amp.autocast("cuda", ...)``."""

    def __init__(
        self, enabled: bool = True, dtype: DType = _dtypes.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("cuda", dtype, enabled, cache_enabled)


custom_fwd = functools.partial(amp.custom_fwd, device_type="cuda")
custom_bwd = functools.partial(amp.custom_bwd, device_type="cuda")
