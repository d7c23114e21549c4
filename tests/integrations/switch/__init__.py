"""Tests of `enable`."""
