"""The operations of the contract, written once in SQL, over a `Database` that is SQLite or PostgreSQL."""
