"""One adapter for each protocol: from its body to a `Request`, and from a job's deltas to its answer."""
