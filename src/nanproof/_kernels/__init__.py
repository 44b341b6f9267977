"""Fused kernels: buffers in, buffers out. Nothing heavy is imported until one is needed.

A task's formula is recorded as a graph (`recorder`), differentiated (`autodiff`) and simplified
(`simplify`). `plan` fits that to the arrays' layouts, as launches that `cpu` or `cuda` compiles.
"""
