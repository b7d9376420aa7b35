"""From a model to stored reports, for many clients at once: train, encode, randomise, seal and charge."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, cast

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.aggregation.column_statistics import encode_histograms
from shufflefl_mq.aggregation.extra_rounds import spread_vectors
from shufflefl_mq.aggregation.mean_residual import add_mean_residual
from shufflefl_mq.aggregation.model_update import Float32Array, ModelUpdateEncoder, TrainingResult
from shufflefl_mq.logs import get_logger
from shufflefl_mq.parties.client.ledger.outbox import OutboxMessage
from shufflefl_mq.parties.client.ledger.store import Account, Ledger
from shufflefl_mq.privacy.accounting.accountant import Budget
from shufflefl_mq.privacy.mechanisms.registry import create_randomiser, get_accountant
from shufflefl_mq.privacy.policy import describe_threat_model
from shufflefl_mq.privacy.random.generator import SecureRandom
from shufflefl_mq.privacy.secret_sharing.masks import NONCE_BYTES, apply_mask, derive_mask_key
from shufflefl_mq.protocol.layout import Layout, Weights, validate_layout
from shufflefl_mq.protocol.messages.models import GlobalModel, RoundKind
from shufflefl_mq.protocol.messages.payloads import ReportCodec, create_report_envelope
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.protocol.table_metadata import apply_metadata
from shufflefl_mq.protocol.table_schema import Table

log = get_logger(__name__)

type RoundEncoders = Mapping[RoundKind, Callable[[GlobalModel, Sequence[int]], Float32Array]]
"""For each kind of extra round, a function that returns a vector of L2 norm at most 1 for each of the clients."""


class Learner(Protocol):
    """Local training, for several clients in one call."""

    @property
    def layout(self) -> Layout:
        """The shapes of the model's tensors."""

    @property
    def batch_size(self) -> int:
        """The maximum number of clients in one call."""

    def train(
        self,
        weights: Weights,
        clients: Sequence[int],
        states: Sequence[bytes | None],
        encoder: ModelUpdateEncoder | None = None,
    ) -> TrainingResult:
        """Train from the global `weights`, and optionally apply `encoder.project`. A failure gives an update of NaN."""

    def personalise(self, weights: Weights, clients: Sequence[int], states: Sequence[bytes | None]) -> list[bytes]:
        """Return each client's personal state after fine-tuning from the global `weights`."""


class TableLearner(Learner, Protocol):
    """The learner of a run with a table."""

    def bind_table(self, table: Table | None) -> None:
        """Use the encoding of `table` from now on."""

    def read_table_rows(self, client: int, column_count: int) -> NDArray[np.float64]:
        """Return a client's raw inputs, with the target as last column. Invalid data gives no rows."""


def encode_statistics(
    run: Run, learner: Learner, metadata: bytes, version: int, clients: Sequence[int]
) -> Float32Array:
    """Return the histograms of each of `clients`, on the edges in the `metadata` of model `version`."""
    column_count = len(run.table.columns) if run.table else 0
    rows_by_client = [cast(TableLearner, learner).read_table_rows(client, column_count) for client in clients]
    return encode_histograms(run, metadata, version, rows_by_client)


class Reporter:
    """Turns a model into stored reports, within each client's budget."""

    def __init__(
        self,
        run: Run,
        ledger: Ledger,
        learner: Learner,
        target_epsilons: Sequence[float],
        encoders: RoundEncoders | None = None,
    ) -> None:
        validate_layout(run.layout, learner.layout)
        self._run, self._ledger, self._learner, self._encoders = run, ledger, learner, dict(encoders or {})
        if run.table:
            self._encoders[RoundKind.STATISTICS] = lambda model, clients: encode_statistics(
                run, learner, model.metadata, model.header.version, clients
            )
        self._metadata: bytes | None = None
        self._randomiser, accountant = create_randomiser(run.policy), get_accountant(run.policy)
        self._envelope, self._payloads = create_report_envelope(run), ReportCodec(run)
        self._coshuffler_key = None if run.policy.trusted_shuffler else run.get_public_key(Role.COSHUFFLER)
        self._random = SecureRandom()
        self._budgets = {epsilon: accountant.select_budget(epsilon) for epsilon in set(target_epsilons)}
        ledger.open_accounts(run, target_epsilons)
        for epsilon, budget in sorted(self._budgets.items()):
            if budget is None:
                log.warning("no level meets this target epsilon, so its clients only personalise", epsilon=epsilon)
                continue
            log.info(
                "budget set",
                name=run.policy.level_names[budget.level],
                epsilon=budget.epsilon,
                local_epsilon=budget.local_epsilon,
                delta=run.policy.delta,
                colluding=run.policy.colluding,
                holds_against=describe_threat_model(run.policy.trusted_shuffler, run.policy.colluding),
            )

    def process_model(self, model: GlobalModel, clients: Sequence[int]) -> list[OutboxMessage]:
        """Store and return a report for each client with budget left, and personalise the others, once per version."""
        run, version, kind, ledger = self._run, model.header.version, model.header.kind, self._ledger
        if kind is RoundKind.CLOSING:
            return []
        if run.table and kind is not RoundKind.STATISTICS and model.metadata != self._metadata:
            cast(TableLearner, self._learner).bind_table(apply_metadata(run.table, model.metadata))
            ledger.metadata = self._metadata = model.metadata
        max_reports = run.policy.reports if kind is RoundKind.EVALUATION else run.reports_before_evaluation
        budgets: dict[Account, Budget] = {}
        non_reporting: list[int] = []
        for account in ledger.get_accounts(clients):
            if account.version >= version:
                continue
            budget = self._budgets[account.target_epsilon]
            if budget is None or account.report_count >= max_reports or model.header.final:
                non_reporting.append(account.client)
            else:
                budgets[account] = budget
        if non_reporting and kind is RoundKind.TRAINING:
            states = self._learner.personalise(model.weights, non_reporting, ledger.get_personal_states(non_reporting))
            ledger.save_personal_states(version, dict(zip(non_reporting, states, strict=True)))
        if not (reporting := [account.client for account in budgets]):
            return []
        if kind is not RoundKind.TRAINING:
            vectors = spread_vectors(self._encoders[kind](model, reporting), run.policy.vector_length)
            messages = self._seal_reports(version, budgets, vectors)
            return ledger.charge_reports(version, max_reports, dict.fromkeys(reporting, b""), messages)
        encoder = ModelUpdateEncoder(run.policy, model.scales, version - run.statistics_rounds, run.layout)
        result = self._learner.train(model.weights, reporting, ledger.get_personal_states(reporting), encoder)
        vectors = encoder.encode(result)
        add_mean_residual(run, model.scales, vectors, result.get_last_values())
        messages = self._seal_reports(version, budgets, vectors)
        new_states = dict(zip(reporting, result.states, strict=True))
        return ledger.charge_reports(version, max_reports, new_states, messages, result.failures.values())

    def _seal_reports(
        self, version: int, budgets: dict[Account, Budget], vectors: Float32Array
    ) -> list[tuple[int, bytes]]:
        """Randomise, mask and encrypt `vectors` of any kind. Return each message with its client."""
        rows = self._randomiser.randomise(vectors, list(budgets.values()), self._random)
        messages = []
        for (account, budget), row in zip(budgets.items(), rows, strict=True):
            payload = self._encode_payload(account, version, budget.level, row.tobytes())
            for message in self._envelope.seal(account.public_key, account.shared_key, version, payload):
                messages.append((account.client, message))
        return messages

    def _encode_payload(self, account: Account, version: int, level: int, row: bytes) -> bytes:
        nonce = b""
        if self._coshuffler_key:
            nonce, digest = os.urandom(NONCE_BYTES), self._run.digest
            keys = account.coshuffler_key, account.public_key, self._coshuffler_key
            row = apply_mask(row, derive_mask_key(*keys, digest, version, nonce))
        is_last = account.report_count + 1 >= self._run.reports_before_evaluation
        return self._payloads.encode(level, nonce, row, is_last=is_last)
