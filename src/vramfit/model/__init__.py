"""A `Checkpoint` as a `Model`: traits, and weights by role. Pure."""
