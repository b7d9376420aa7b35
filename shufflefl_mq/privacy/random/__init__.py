"""Cryptographic randomness: keystreams, the noise generator and exact samplers."""
