"""JSON schemas for structured output, and the check that llguidance can compile a grammar."""
