"""Stepping during the backward pass: hooks that hand the engine a few gradients at a time."""

from .hooks import BackwardHooks

__all__ = ["BackwardHooks"]
