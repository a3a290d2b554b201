"""The kernels for NVIDIA GPUs. With TRITON_INTERPRET=1 set before this import, they run on the CPU."""

from expertd_kernels.triton.kernels import TritonKernels

__all__ = ["TritonKernels"]
