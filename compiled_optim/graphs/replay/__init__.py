"""Repeats recorded work on the same memory: in a CUDA graph, or step by step on a CPU."""
