"""The vocabulary that every process shares: jobs, records, states, values and settings."""
