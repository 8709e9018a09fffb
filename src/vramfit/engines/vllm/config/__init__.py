"""vLLM's defaults and refusals."""
