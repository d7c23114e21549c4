"""Checks the CUDA kernels without a GPU: they are built for sm_90, and interpreted on the CPU.

No cubin runs, NumPy stands in for libdevice, and nothing here exercises streams or graph capture.
"""

import os

import pytest

try:
    import triton  # noqa: F401
except ImportError as error:
    if os.environ.get("CI"):
        raise
    pytest.skip(f"needs Triton: {error}", allow_module_level=True)
