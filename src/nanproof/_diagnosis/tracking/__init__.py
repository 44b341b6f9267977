"""Follow each non-finite entry, and each zero, back to the operation that made it."""
