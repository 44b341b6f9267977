"""What every layer shares. Nothing here names a framework."""
