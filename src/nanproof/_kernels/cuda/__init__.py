"""Triton kernels, from the same programs as the CPU's. `launch` is what imports Triton."""
