"""Arguments that are written as literals and not as JSON: Gemma 4's notation, and Python's for LFM2."""
