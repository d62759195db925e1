"""The named tuples that ops return, each under its op's name."""

from tensorplay._registry import return_types as _return_types

globals().update(_return_types)
