"""The parts of scripts/agent_sessions.py."""
