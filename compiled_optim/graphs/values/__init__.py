"""Describes what a call takes, returns and stores, so that a replay can do the same."""
