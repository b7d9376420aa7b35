"""Policy, mechanisms, accountants, the shuffle and randomness: numpy, no I/O, no torch."""
