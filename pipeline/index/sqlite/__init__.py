"""The index as one SQLite file in WAL mode, shared by the processes of one machine."""
