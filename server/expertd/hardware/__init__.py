"""The host, its GPUs, and which process runs on which device."""
