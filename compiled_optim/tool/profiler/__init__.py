"""Measures the optimizers of running code, and what switching them to ours would gain."""

from .report import OptimizerReport, Report
from .session import profile

__all__ = ["OptimizerReport", "Report", "profile"]
