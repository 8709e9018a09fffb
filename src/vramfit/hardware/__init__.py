"""The GPUs, from NVML or the catalog."""
