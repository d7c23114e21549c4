"""Tells from a model's modules, names and shapes what each of its parameters is."""

from .hidden import hidden_matrices
from .kinds import embedding_tables, offsets, vectors
from .matrices import matrix_views

__all__ = ["embedding_tables", "hidden_matrices", "matrix_views", "offsets", "vectors"]
