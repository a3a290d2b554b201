"""The arithmetic of expertd: one interface, with a PyTorch reference and fast implementations."""

from expertd_kernels.interface import (
    BLOCK_TOKENS,
    Activation,
    Array,
    Batch,
    Expert,
    ExpertShape,
    ExpertTable,
    Kernels,
    KVCache,
    KVShape,
    Matrix,
    Norm,
    Owners,
    Sampling,
    Scores,
    Share,
)
from expertd_kernels.weights import Format, Host, InFile, Weight

__all__ = [
    "BLOCK_TOKENS",
    "Activation",
    "Array",
    "Batch",
    "Expert",
    "ExpertShape",
    "ExpertTable",
    "Format",
    "Host",
    "InFile",
    "KVCache",
    "KVShape",
    "Kernels",
    "Matrix",
    "Norm",
    "Owners",
    "Sampling",
    "Scores",
    "Share",
    "Weight",
]
