"""Several processes as one worker. Rank 0 is the worker, and has the others make each of its calls."""
