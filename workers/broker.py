"""Replaces this process with the local RabbitMQ broker in ./broker."""

from pathlib import Path

from shufflefl_mq.deployment.broker.node import LocalBroker

LocalBroker(Path("broker")).replace_this_process("rabbitmq-server")
