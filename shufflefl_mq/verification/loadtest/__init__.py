"""`loadtest`: throughput, fault injection and reconciliation of every report."""
