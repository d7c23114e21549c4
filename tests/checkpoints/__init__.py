"""Saving and loading: our own checkpoints, those of earlier releases and those of others."""
