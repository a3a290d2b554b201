"""The router: scheduling, attention, gating, dispatch and sampling. It loads no expert."""
