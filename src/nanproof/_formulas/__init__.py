"""The mathematics that several functions, or formulas and kernels, share."""
