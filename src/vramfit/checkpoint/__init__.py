"""A folder, Hub id or snapshot as a `Checkpoint`. All model I/O is here."""
