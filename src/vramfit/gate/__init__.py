"""Many launches, checked in one process."""
