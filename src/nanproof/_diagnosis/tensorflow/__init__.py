"""Trace and watch TensorFlow."""
