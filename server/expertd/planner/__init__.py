"""A model's memory requirements, and the plan that shares each device between processes."""
