"""Reading and encoding CSV, Parquet and Excel tables."""
