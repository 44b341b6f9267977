"""MLX. It runs the formulas, and has no kernels."""
