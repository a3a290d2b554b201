"""Decode on a GPU: steps of a few fixed shapes, each captured once and replayed."""
