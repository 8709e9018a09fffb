"""Files that name a vLLM launch without spelling out its command."""
