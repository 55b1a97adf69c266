"""The index in a SQLite file in the state folder, for one machine."""
