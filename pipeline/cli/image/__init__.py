"""What `pipeline dockerfile` writes."""
