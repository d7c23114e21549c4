"""Tests of each command, run as a user would run it."""
