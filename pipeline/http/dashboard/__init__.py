"""The page at `/`, and what it reads."""
