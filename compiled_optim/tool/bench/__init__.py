"""Measurement behind the command line tool and perf/. Not public API."""
