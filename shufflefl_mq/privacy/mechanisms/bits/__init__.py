"""The default mechanism: an L2-clipped, rotated update, sent as one biased bit per value."""
