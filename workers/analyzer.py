"""Runs the analyzer in ./analyzer. Options come from the command line or from SHUFFLEFL_* variables."""

import sys

from shufflefl_mq.cli.main import main

main(["analyzer", *sys.argv[1:]])
