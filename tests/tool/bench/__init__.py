"""Tests of the timing loop and its workloads."""
