"""Empirical checks of the product's claims: the privacy audit and the load test."""
