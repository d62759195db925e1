"""PyTorch's switch between two forms of its attention layers. Ours have one, so it is only kept."""

_is_enabled = True


def get_fastpath_enabled() -> bool:
    return _is_enabled


def set_fastpath_enabled(value: bool) -> None:
    global _is_enabled
    _is_enabled = value
