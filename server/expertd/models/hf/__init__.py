"""The transformers backend: that library's own model code runs all but the experts. This imports torch."""

import os

# Before transformers reads it. Its kernels from the hub are remote code.
os.environ["USE_HUB_KERNELS"] = "0"
