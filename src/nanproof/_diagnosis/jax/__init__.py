"""Trace and watch JAX."""
