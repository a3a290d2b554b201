"""An expert-parallel inference server for Mixture-of-Experts models."""
