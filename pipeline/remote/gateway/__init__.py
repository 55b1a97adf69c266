"""The server's end: a process that does on the index what its remote workers ask."""
