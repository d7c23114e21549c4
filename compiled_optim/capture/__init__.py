"""Puts a whole update in a CUDA graph, and keeps that graph true to the Python around it."""

from .step import capture_step
from .update import graphed

__all__ = ["capture_step", "graphed"]
