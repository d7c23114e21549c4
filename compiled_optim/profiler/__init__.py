"""Measures the optimizers of running code, and what switching them to ours would gain."""

from compiled_optim.profiler.report import Change, Comparison, OptimizerReport, Report, TorchForm
from compiled_optim.profiler.session import profile

__all__ = ["Change", "Comparison", "OptimizerReport", "Report", "TorchForm", "profile"]
