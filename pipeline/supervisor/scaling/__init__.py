"""Adding, removing and unloading workers, and sharing the cores among them, as the load changes."""
