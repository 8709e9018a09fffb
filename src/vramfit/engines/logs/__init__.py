"""Log analysis that all engines share."""
