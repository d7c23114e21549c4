"""Decides for each call whether it is observed, captured, replayed or simply run."""
