"""A decoder is a row of sublayers. Here are their contract, the residual stream, and all but mixers."""
