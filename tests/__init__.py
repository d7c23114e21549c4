"""The tests. Their folders follow the package's, and table.py has the configurations."""
