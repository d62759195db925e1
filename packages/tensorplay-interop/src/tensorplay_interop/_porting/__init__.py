"""Porting a model's weights between frameworks.

Each framework describes its models as ``Layer``s, whose variables are a few reversible steps away
from PyTorch's layout. Layers are then paired, and every value travels through that one layout.
"""

from tensorplay_interop._porting.porting import port_weights
from tensorplay_interop._porting.report import PortedTensor, PortError, PortReport

__all__ = ["PortError", "PortReport", "PortedTensor", "port_weights"]
