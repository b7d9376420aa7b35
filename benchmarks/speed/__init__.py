"""Benchmarks of speed against peer frameworks, and of scalability."""
