"""Reverse-mode automatic differentiation."""

from tensorplay.autograd import functional, graph
from tensorplay.autograd.anomaly_mode import detect_anomaly, set_detect_anomaly
from tensorplay.autograd.variable import Variable
from tensorplay.autograd._engine import backward, grad
from tensorplay.autograd.function import Function
from tensorplay.autograd.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from tensorplay.autograd.gradcheck import gradcheck, gradgradcheck

__all__ = [
    "Function",
    "Variable",
    "detect_anomaly",
    "set_detect_anomaly",
    "functional",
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
