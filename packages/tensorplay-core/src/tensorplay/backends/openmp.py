"""OpenMP, which is not used: the thread pool is TensorPlay's own."""


def is_available() -> bool:
    return False
