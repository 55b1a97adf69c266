"""Workers that dial in: the protocol, the worker's queue, its supervisor's relay, and the server's gateway."""
