"""Makes a graph of an observed call, and passes tensors in and out of its replays."""
