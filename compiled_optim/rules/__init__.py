"""Update rules: tensor maths for one parameter, and nothing else."""
