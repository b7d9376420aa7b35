"""Tables that commands print, built from the same objects that `--json` prints."""
