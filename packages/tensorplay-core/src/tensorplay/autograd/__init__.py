"""Reverse-mode automatic differentiation."""

from tensorplay.autograd import graph
from tensorplay.autograd._engine import backward, grad
from tensorplay.autograd.function import Function
from tensorplay.autograd.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from tensorplay.autograd.gradcheck import gradcheck, gradgradcheck

__all__ = [
    "Function",
    "backward",
    "enable_grad",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "graph",
    "inference_mode",
    "no_grad",
    "set_grad_enabled",
]
