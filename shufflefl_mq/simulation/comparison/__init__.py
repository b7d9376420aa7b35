"""Comparing shuffled training with baseline methods."""
