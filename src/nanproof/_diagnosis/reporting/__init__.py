"""Choose the fault to blame and its cure, and write them up."""
