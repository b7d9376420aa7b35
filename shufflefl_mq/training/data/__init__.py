"""Loading, batching, partitioning and validation of a task's samples."""
