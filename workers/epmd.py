"""Replaces this process with the Erlang port mapper of the local broker in ./broker."""

from pathlib import Path

from shufflefl_mq.deployment.broker.node import LocalBroker

LocalBroker(Path("broker")).replace_this_process("epmd")
