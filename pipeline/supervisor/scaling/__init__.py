"""Adding, removing and unloading workers as the load changes."""
