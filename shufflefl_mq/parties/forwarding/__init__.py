"""The service loop, store and client registry that both shufflers use."""
