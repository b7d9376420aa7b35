"""Runs the co-shuffler in ./coshuffler. Options come from the command line or from SHUFFLEFL_* variables."""

import sys

from shufflefl_mq.cli.main import main

main(["coshuffler", *sys.argv[1:]])
