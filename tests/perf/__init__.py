"""Tests of the benchmark suites in perf/."""
