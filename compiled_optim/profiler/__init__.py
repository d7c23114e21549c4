"""Measures the optimizers of running code, and what switching them to ours would gain."""

from compiled_optim.profiler.report import OptimizerReport, Report
from compiled_optim.profiler.session import profile

__all__ = ["OptimizerReport", "Report", "profile"]
