"""`invite`, `join` and `up --next-run`: the steps of `keygen`, `init` and `enroll`, carried through the broker."""
