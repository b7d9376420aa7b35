"""Flower's SecAgg+ in one process, with no network and no training. Arguments: clients, dimensions, rounds."""

import json
import math
import sys
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
from flwr.app import Context, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.supercore.task_identity import TaskIdentity

from benchmarks.speed.timing import Timing, read_clocks

_RUN_ID = 1


class FixedClient(NumPyClient):
    """Returns the same weights in every round, so their average can be checked."""

    def __init__(self, weights: np.ndarray) -> None:
        self._weights = weights

    def fit(self, parameters, config):
        return [self._weights], 1000, {}


class LocalGrid:
    """Delivers each message directly to its client, without serialisation."""

    run = SimpleNamespace(run_id=_RUN_ID)

    def __init__(self, client_count: int, weights: np.ndarray) -> None:
        self._app = ClientApp(lambda context: FixedClient(weights).to_client(), mods=[secaggplus_mod])
        self._contexts = {node: Context(_RUN_ID, node, {}, RecordDict(), {}) for node in range(2, client_count + 2)}

    def get_node_ids(self):
        return list(self._contexts)

    def send_and_receive(self, messages, *, timeout=None):
        # A client mutates its message, and some are shared. The copy shares the arrays' bytes.
        return [self._app(deepcopy(m), self._contexts[m.metadata.dst_node_id]) for m in messages]


class CheckedAverage(FedAvg):
    """Verifies the unmasked average after each round, and then records the time."""

    def __init__(self, client_count: int, weights: np.ndarray) -> None:
        zeros = ndarrays_to_parameters([np.zeros_like(weights)])
        super().__init__(fraction_evaluate=0, min_fit_clients=client_count, initial_parameters=zeros)
        self._weights, self.timings = weights, [read_clocks(0)]

    def aggregate_fit(self, server_round, results, failures):
        # Every result already holds the average, so FedAvg's own pass over them is left out.
        average = results[0][1].parameters
        if failures or not np.allclose(parameters_to_ndarrays(average)[0], self._weights, atol=1e-3):
            raise RuntimeError("secure aggregation failed")
        self.timings.append(read_clocks(server_round * len(results)))
        return average, {}


def measure_throughput(client_count: int, dimensions: int, rounds: int) -> Timing:
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = _RUN_ID, 1, 1
    weights = np.random.default_rng().standard_normal(dimensions, np.float32)
    neighbours = 2 * math.floor(math.log2(client_count))
    workflow = SecAggPlusWorkflow(num_shares=neighbours + 1, reconstruction_threshold=neighbours // 2 + 1)
    grid, strategy = LocalGrid(client_count, weights), CheckedAverage(client_count, weights)
    context = LegacyContext(Context(_RUN_ID, 1, {}, RecordDict(), {}), ServerConfig(rounds), strategy)
    DefaultWorkflow(fit_workflow=workflow)(grid, context)
    return strategy.timings[rounds].subtract(strategy.timings[0])


if __name__ == "__main__":
    print(json.dumps(measure_throughput(*map(int, sys.argv[1:]))))
