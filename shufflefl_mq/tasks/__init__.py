"""The built-in tasks, and loading a user's task and data."""
