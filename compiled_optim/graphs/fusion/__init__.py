"""`compile=True`: hands what a recording holds between the optimizers' kernels to Inductor."""
