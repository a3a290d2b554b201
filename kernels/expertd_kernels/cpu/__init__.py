"""The kernels for CPUs: C++ behind NumPy arrays. Results are float32, and torch is never imported."""

from expertd_kernels.cpu._native import builds
from expertd_kernels.cpu.kernels import CpuKernels

__all__ = ["CpuKernels", "builds"]
