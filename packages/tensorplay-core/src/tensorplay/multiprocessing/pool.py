"""The standard pool, which shares tensors once this package is imported."""

from multiprocessing.pool import Pool

__all__ = ["Pool"]
