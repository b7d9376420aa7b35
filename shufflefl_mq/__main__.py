"""Runs the `shufflefl` command."""

from shufflefl_mq.cli.main import main

main()
