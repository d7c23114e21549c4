"""Tests of `create`, `convert` and `enable`, and of training with other frameworks."""
