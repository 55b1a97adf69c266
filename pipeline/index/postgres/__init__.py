"""The index in PostgreSQL, for several machines that share no disk. Importing its modules needs psycopg."""
