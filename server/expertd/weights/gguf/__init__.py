"""GGUF files: their names, their headers, their tensors and their tokenizers."""
