"""What every party shares: the work thread, retries, the model stream and the files of a state directory."""
