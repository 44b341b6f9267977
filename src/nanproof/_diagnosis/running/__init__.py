"""Run a call under the tracers, and undo what it changes."""
