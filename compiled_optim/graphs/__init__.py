"""Puts a whole update in a graph, and keeps that graph true to the Python around it."""

from .decorator import graphed
from .step import capture_step

__all__ = ["capture_step", "graphed"]
