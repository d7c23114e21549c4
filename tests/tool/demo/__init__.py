"""Tests of the demo's model, text and optimizers."""
