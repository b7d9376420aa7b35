"""Running the whole pipeline in one process, and reporting its results."""
