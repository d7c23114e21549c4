"""What only a GPU can tell. tools/check-gpu runs these first."""
