"""The shuffler: admits reports, closes rounds, and sends each round as a batch or a share."""
