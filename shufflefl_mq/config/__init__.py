"""Resolving a run file, flags and a task's defaults into a run."""
