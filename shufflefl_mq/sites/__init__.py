"""A client's or site's data: its owners, the key that reports for each, and the models fine-tuned on it."""
