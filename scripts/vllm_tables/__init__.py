"""Read vLLM's tables from its source, without importing it."""
