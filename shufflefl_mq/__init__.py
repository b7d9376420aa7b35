"""Personalised federated learning with shuffle-model differential privacy, over RabbitMQ."""

# Lazy, so that a worker and `--help` never import torch.
lazy from shufflefl_mq.errors import UserError
lazy from shufflefl_mq.inference.personalisation import load_model, personalise
lazy from shufflefl_mq.inference.prediction import evaluate, predict
lazy from shufflefl_mq.simulation.comparison.compare import compare
lazy from shufflefl_mq.simulation.comparison.results import Comparison
lazy from shufflefl_mq.simulation.result import Result
lazy from shufflefl_mq.simulation.simulate import simulate
lazy from shufflefl_mq.sites.client import Client
lazy from shufflefl_mq.tasks.table_task import table_task
lazy from shufflefl_mq.training.data.partition import by_user, dirichlet, iid
lazy from shufflefl_mq.training.task import Task

__all__ = [
    "Client",
    "Comparison",
    "Result",
    "Task",
    "UserError",
    "by_user",
    "compare",
    "dirichlet",
    "evaluate",
    "iid",
    "load_model",
    "personalise",
    "predict",
    "simulate",
    "table_task",
]
