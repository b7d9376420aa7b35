"""The co-shuffler: validates each manifest, and sends the share of the masks."""
