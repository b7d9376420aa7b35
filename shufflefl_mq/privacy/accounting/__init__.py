"""Renyi differential privacy (RDP) accounting that all mechanisms share."""
