"""Runs the shuffler in ./shuffler. Options come from the command line or from SHUFFLEFL_* variables."""

import sys

from shufflefl_mq.cli.main import main

main(["shuffler", *sys.argv[1:]])
