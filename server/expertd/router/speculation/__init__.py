"""Speculative decoding: drafts of the next tokens, and whether verifying them is worth its cost."""
