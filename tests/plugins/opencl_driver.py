"""Whether the OpenCL driver at hand can serve this machine."""

import os

import pytest
from launching import PYTHON, output_of


def require_driver():
    """Skips on a processor that the wheel's PoCL does not know, unless another driver is named."""
    program = "import pyopencl as cl; print(cl.get_platforms()[0].get_devices()[0].version)"
    if "OCL_ICD_VENDORS" not in os.environ and "-generic" in output_of(*PYTHON, "-c", program):
        pytest.skip("PoCL's wheel is too old for this processor; see docs/contributing.md")
