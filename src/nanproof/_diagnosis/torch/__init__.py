"""Trace and watch torch."""
