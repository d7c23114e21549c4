"""Tests of `compiled_optim.profile`."""
