"""Runs the client in ./client. Options come from the command line or from SHUFFLEFL_* variables."""

import sys

from shufflefl_mq.cli.main import main

main(["client", *sys.argv[1:]])
