"""Watches one real call, to learn which Python values it reads and writes."""
