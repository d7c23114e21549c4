"""The rule language, and the precisions and widths of state that the compiler adds to a rule."""
