"""vLLM's startup, walked on paper. Pointers are `module:name` under `vllm.`."""
