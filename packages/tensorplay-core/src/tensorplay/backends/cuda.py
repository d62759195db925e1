"""Settings for a CUDA plugin to read. Only the choice of attention kernels applies to the CPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from tensorplay import _devices, _settings
from tensorplay._ops.attention import FUSED_BACKENDS, enabled_backends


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
_allows_narrow_sums = False


def is_built() -> bool:
    """Whether a plugin provides the "cuda" device type, with or without a GPU."""
    return "cuda" in _devices.backends


def is_flash_attention_available() -> bool:
    return False


def _switch(name: str) -> tuple[Callable[[], bool], Callable[[bool], None]]:
    def enable(enabled: bool) -> None:
        names = {*enabled_backends, name} if enabled else set(enabled_backends) - {name}
        enabled_backends[:] = sorted(names, key=lambda each: (each not in FUSED_BACKENDS, each))

    return lambda: name in enabled_backends, enable


flash_sdp_enabled, enable_flash_sdp = _switch("FLASH_ATTENTION")
math_sdp_enabled, enable_math_sdp = _switch("MATH")
mem_efficient_sdp_enabled, enable_mem_efficient_sdp = _switch("EFFICIENT_ATTENTION")
cudnn_sdp_enabled, enable_cudnn_sdp = _switch("CUDNN_ATTENTION")


def allow_fp16_bf16_reduction_math_sdp(enabled: bool) -> None:
    """Allow attention to sum in 16 bits. The CPU never does."""
    global _allows_narrow_sums
    _allows_narrow_sums = enabled


def fp16_bf16_reduction_math_sdp_allowed() -> bool:
    return _allows_narrow_sums


def sdp_kernel(
    enable_flash: bool = True,
    enable_math: bool = True,
    enable_mem_efficient: bool = True,
    enable_cudnn: bool = True,
) -> AbstractContextManager[Any]:
    """The older spelling of ``nn.attention.sdpa_kernel``."""
    from tensorplay.nn.attention import SDPBackend, sdpa_kernel

    choices = {
        SDPBackend.FLASH_ATTENTION: enable_flash,
        SDPBackend.MATH: enable_math,
        SDPBackend.EFFICIENT_ATTENTION: enable_mem_efficient,
        SDPBackend.CUDNN_ATTENTION: enable_cudnn,
    }
    return sdpa_kernel([backend for backend, enabled in choices.items() if enabled])
