"""The sublayers that mix tokens, and so keep state: each form of attention, and the recurrences."""
