"""NumPy, which also serves numbers and lists."""
