"""Runs the registrar of the operator in this directory."""

from shufflefl_mq.cli.main import main

main(["registrar"])
