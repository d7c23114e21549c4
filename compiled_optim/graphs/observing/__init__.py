"""Watches one real call, and concludes when a graph of it would be valid."""
