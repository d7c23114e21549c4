"""Turns a stage into something to call: an eager function, or a kernel from Inductor."""
