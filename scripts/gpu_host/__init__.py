"""What `gpu_check.py` needs to run on a GPU host that has no network."""
