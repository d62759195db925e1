"""Neural networks: modules, parameters, initializers, and the functions behind the layers."""

from tensorplay.nn import functional, grad, init, modules, parameter, utils
from tensorplay.nn._loss_options import LinearCrossEntropyOptions
from tensorplay.nn.modules import *  # noqa: F403
from tensorplay.nn.parameter import Buffer, Parameter, UninitializedBuffer, UninitializedParameter

__all__ = [
    "Buffer",
    "LinearCrossEntropyOptions",
    "Parameter",
    "UninitializedBuffer",
    "UninitializedParameter",
    "functional",
    "grad",
    "init",
    "parameter",
    "utils",
]
__all__ += modules.__all__
