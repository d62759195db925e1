"""Tools for testing ops, and the table of sample calls that TensorPlay's own tests run."""

from tensorplay.testing._table import Case, op_cases

__all__ = ["Case", "op_cases"]
