"""Building, storing and checking kernels."""
