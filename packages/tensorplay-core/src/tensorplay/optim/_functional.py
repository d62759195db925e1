"""The optimizers' steps as functions of lists of tensors.

Their `foreach`, `fused`, `has_complex` and `has_sparse_grad` choose among PyTorch's
implementations of one result. There is one here, which serves every value.
"""

import importlib

# Each lives in the module of its name.
__all__ = [
    *("adadelta", "adagrad", "adam", "adamax", "adamw", "asgd"),
    *("nadam", "radam", "rmsprop", "rprop", "sgd", "sparse_adam"),
]

globals().update(
    {name: getattr(importlib.import_module(f"{__package__}.{name}"), name) for name in __all__}
)
