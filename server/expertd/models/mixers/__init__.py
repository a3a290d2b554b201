"""The part of a layer that mixes tokens: each form of attention."""
