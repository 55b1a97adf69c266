"""Where jobs and records are kept, and the operations on them."""
