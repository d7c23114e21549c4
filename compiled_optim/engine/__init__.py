"""Runs a rule on real tensors: plans each step, gives the state its memory, and launches."""
