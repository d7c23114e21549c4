"""Records the tensor operations of a call, and finds those that no graph can hold."""
