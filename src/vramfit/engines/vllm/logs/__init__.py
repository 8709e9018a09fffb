"""A log's sentences as an `Observation`."""
