"""The run's public description, its keys and messages, and the rules of a round."""
