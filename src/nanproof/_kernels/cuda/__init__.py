"""Triton kernels, written from the same programs as the CPU's. Only `launch` imports Triton."""
