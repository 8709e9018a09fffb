"""The phases on each rank, and their wording."""
