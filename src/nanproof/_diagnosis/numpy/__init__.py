"""Trace and watch NumPy."""
