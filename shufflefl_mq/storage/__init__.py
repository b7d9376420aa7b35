"""Generic persistence: SQLite stores, locks, migrations, and text and model files."""
