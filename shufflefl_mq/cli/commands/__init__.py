"""The commands, grouped by purpose. They import lazily, so that `--help` is fast."""
