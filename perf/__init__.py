"""The project's speed and memory targets, measured beside third-party peers: `python -m perf`."""
