"""From a validated request to text: prompts, jobs at the routers, and detokenisation."""
