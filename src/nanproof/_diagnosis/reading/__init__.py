"""Look at any array, container or model, without importing a framework."""
