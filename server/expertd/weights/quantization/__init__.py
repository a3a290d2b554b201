"""Quantised safetensors checkpoints: what their configs declare, and where their matrices lie."""

from expertd.weights.quantization.configs import declared_quantization, quantization_of
from expertd.weights.quantization.schemes import Quantization

__all__ = ["Quantization", "declared_quantization", "quantization_of"]
