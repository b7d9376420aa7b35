"""One package for each party to a run, and the code that they share. None of them imports torch."""
