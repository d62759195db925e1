"""Settings for a CUDA plugin to read. They change nothing on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from tensorplay import _devices, _settings
from tensorplay.backends import _flags


class _Matmul:
    allow_fp16_reduced_precision_reduction = allow_bf16_reduced_precision_reduction = True
    allow_fp16_accumulation = False
    fp32_precision = "none"

    @property
    def allow_tf32(self) -> bool:
        """Another view of ``set_float32_matmul_precision``."""
        return _settings.get_float32_matmul_precision() != "highest"

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        _settings.set_float32_matmul_precision("high" if allowed else "highest")


matmul = _Matmul()
_attention = dict.fromkeys(("flash", "math", "mem_efficient", "cudnn"), True) | {"narrow": False}


def is_built() -> bool:
    """Whether a plugin provides the "cuda" device type, with or without a GPU."""
    return "cuda" in _devices.backends


def is_flash_attention_available() -> bool:
    return False


def _switch(name: str) -> tuple[Callable[[], bool], Callable[[bool], None]]:
    def enable(enabled: bool) -> None:
        _attention[name] = enabled

    return lambda: _attention[name], enable


flash_sdp_enabled, enable_flash_sdp = _switch("flash")
math_sdp_enabled, enable_math_sdp = _switch("math")
mem_efficient_sdp_enabled, enable_mem_efficient_sdp = _switch("mem_efficient")
cudnn_sdp_enabled, enable_cudnn_sdp = _switch("cudnn")
fp16_bf16_reduction_math_sdp_allowed, allow_fp16_bf16_reduction_math_sdp = _switch("narrow")


def sdp_kernel(
    enable_flash: bool = True,
    enable_math: bool = True,
    enable_mem_efficient: bool = True,
    enable_cudnn: bool = True,
) -> AbstractContextManager[None]:
    """Choose the attention kernels that are allowed in a ``with`` block."""
    choices = {name.removeprefix("enable_"): value for name, value in locals().items()}
    return _flags.assigned(_attention, **choices)
