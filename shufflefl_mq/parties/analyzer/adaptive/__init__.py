"""Tuning of the clip norm and the learning rate from privately released statistics."""
