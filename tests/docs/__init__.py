"""Tests that run the manual, its examples and the docstrings."""
