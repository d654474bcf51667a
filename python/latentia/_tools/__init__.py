"""The commands, and what only they use."""
