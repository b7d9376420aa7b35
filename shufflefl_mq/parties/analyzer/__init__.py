"""The analyzer role, which turns shuffled rounds into signed models."""
