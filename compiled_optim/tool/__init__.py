"""The `compiled-optim` command, and the profiler, benchmark loop and demo behind it."""
