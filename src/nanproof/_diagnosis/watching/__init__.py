"""Stop a training run at its first bad step, undo that step, and have it explained."""
