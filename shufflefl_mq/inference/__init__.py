"""Exporting, loading and personalising trained models."""
