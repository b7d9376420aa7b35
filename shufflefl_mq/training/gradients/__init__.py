"""Per-client gradients. A group is a set of clients that share one vmap pass."""
