"""The forms that a report can be written in."""
