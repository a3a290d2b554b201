"""A worker: it computes whichever expert it is sent, and holds no request state."""
