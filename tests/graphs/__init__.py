"""`graphed`, `capture_step` and graphs of the user's own, rehearsed and compiled on a CPU."""
