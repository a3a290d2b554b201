"""From a library's checkpoint to layers in one form. It needs no torch, and runs no code from a file."""
