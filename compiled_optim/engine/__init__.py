"""Runs any rule over flat buffers. It knows no algorithm by name, and none of it is public."""
