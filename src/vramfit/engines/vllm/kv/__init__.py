"""Pages, groups and blocks."""
