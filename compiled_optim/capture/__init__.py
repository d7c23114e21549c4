"""Captures forward, backward and the optimizer's step in one CUDA graph."""

from .step import capture_step

__all__ = ["capture_step"]
