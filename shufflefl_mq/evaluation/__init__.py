"""Held-out data, metrics and scores of global and personalised models."""
