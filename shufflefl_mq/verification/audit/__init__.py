"""`audit`: membership inference attacks on the real mechanism."""
