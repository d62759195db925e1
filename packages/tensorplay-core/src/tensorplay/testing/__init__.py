"""Tools for testing ops, and the table of sample calls that TensorPlay's own tests run."""

from tensorplay.testing._comparison import assert_close, make_tensor
from tensorplay.testing._table import Case, op_cases

__all__ = ["Case", "assert_close", "make_tensor", "op_cases"]
