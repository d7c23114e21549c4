"""How a step finds its tensors, and follows whatever a program does to them."""
