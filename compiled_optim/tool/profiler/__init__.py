"""Measures the optimizers of running code, and what switching them to ours would gain."""

from .findings import OptimizerReport
from .report import Report
from .session import profile

__all__ = ["OptimizerReport", "Report", "profile"]
