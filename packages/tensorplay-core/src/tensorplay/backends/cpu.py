"""The CPU's kernels."""

from tensorplay import _C


def get_cpu_capability() -> str:
    """The instruction set in use, such as "AVX2"; "DEFAULT" if it is the baseline."""
    name = _C.active_isa().upper()
    return name if name.startswith("AVX") else "DEFAULT"
