"""The mechanisms, each a local randomiser, a shuffle, an aggregator and an accountant."""
