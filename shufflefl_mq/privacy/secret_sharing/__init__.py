"""The shuffle by two non-colluding shufflers: clients mask rows, and each shuffler permutes one XOR share."""
