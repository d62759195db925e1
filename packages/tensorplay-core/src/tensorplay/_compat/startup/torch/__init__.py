"""What ``import torch`` finds under ``tensorplay run``. It puts TensorPlay in its own place."""

import sys

# First, so that a plugin which imports torch while TensorPlay loads is not given this module.
del sys.modules[__name__]

import tensorplay  # noqa: E402

tensorplay.alias_torch()
