"""The audit's rounds, run through the real randomiser, masks and shuffles, and each adversary's scores."""

import os
from collections import defaultdict
from collections.abc import Buffer

import numpy as np
from numpy.typing import NDArray

from shufflefl_mq.aggregation.model_update import ModelUpdateEncoder, TrainingResult
from shufflefl_mq.privacy.mechanisms.batch import Rows, get_counts_dtype
from shufflefl_mq.privacy.mechanisms.bits.columns import BitsShuffle, Counts, add_column_counts
from shufflefl_mq.privacy.mechanisms.bits.randomiser import BitsRandomiser
from shufflefl_mq.privacy.mechanisms.registry import get_accountant
from shufflefl_mq.privacy.policy import Policy
from shufflefl_mq.privacy.random.generator import SecureRandom
from shufflefl_mq.privacy.secret_sharing import masks, share
from shufflefl_mq.privacy.secret_sharing.column_chunks import count_column_chunks, get_column_chunk
from shufflefl_mq.protocol.messages.models import ModelScales
from shufflefl_mq.protocol.roles import Role

type Scores = NDArray[np.float32]
type Membership = NDArray[np.bool_]
type Attack = tuple[Role, str]
type _ShufflerViews = dict[Role, tuple[Rows, bytes]]

_CANARY_NORM = 100.0
_SCALES = ModelScales(clip_norm=1.0, loss_scale=1.0)
_ENCODED_VERSION = 1  # Fixed, so that each canary's direction under a sketch is the same in every trial.


class CanaryAttack:
    """Clients whose update is either absent or far above the clip norm, each along a distinct axis."""

    def __init__(self, policy: Policy, canary_count: int, rng: SecureRandom) -> None:
        self._policy, self._canary_count, self._rng = policy, canary_count, rng
        self._randomiser, self._budget = BitsRandomiser(policy), get_accountant(policy).get_level_budgets()[-1]
        self._updates = np.eye(canary_count, policy.dimensions, dtype=np.float32) * np.float32(_CANARY_NORM)
        vectors = self._build_vectors(np.ones(canary_count, bool))
        self._axes, self._directions = self._randomiser.rotation.apply(vectors), vectors[:, : policy.update_length]
        self._keys = [os.urandom(32) for _ in range(canary_count)]

    def run_trials(self, trial_count: int) -> tuple[Membership, dict[Attack, Scores]]:
        """Return the membership bit and each attack's score, for each trial and canary."""
        memberships = self._rng.draw_words(np.int8, trial_count, self._canary_count) < 0
        scores: dict[Attack, list[Scores]] = defaultdict(list)
        for version, is_member in enumerate(memberships):
            vectors = self._build_vectors(is_member)
            rows = self._randomiser.randomise(vectors, [self._budget] * self._canary_count, self._rng)
            for attack, score in self._score_round(rows, version).items():
                scores[attack].append(score)
        return memberships, {attack: np.stack(values) for attack, values in scores.items()}

    def _score_round(self, rows: Rows, version: int) -> dict[Attack, Scores]:
        return self._score_two_shufflers(rows, version) | self._score_one_shuffler(rows)

    def _build_vectors(self, is_member: Membership) -> Scores:
        """Encode as a client does, with auxiliary statistics. A non-member is a client whose training failed."""
        updates = np.where(is_member[:, None], self._updates, np.float32(np.nan))
        result = TrainingResult(updates, [], np.zeros(self._canary_count, np.float32), {})
        return ModelUpdateEncoder(self._policy, _SCALES, _ENCODED_VERSION).encode(result)

    def _score_two_shufflers(self, rows: Rows, version: int) -> dict[Attack, Scores]:
        batch, views = self._run_two_shufflers(rows, version, rows[:0])
        scores = self._score_as_analyzer(batch)
        sums = scores[Role.ANALYZER, "counts"]
        for role, (role_rows, dummy_key) in views.items():
            scores[role, "own row"] = np.vecdot(self._centre_rows(role_rows), self._axes)
            # The models reveal at most the counts, from which a shuffler can subtract its share of the dummy rows.
            scores[role, "counts"] = sums - self._project_dummy_rows(dummy_key, self._canary_count)
        return scores

    def _run_two_shufflers(self, rows: Rows, version: int, sybil_rows: Rows) -> tuple[Rows, _ShufflerViews]:
        """Return the analyzer's batch, and each shuffler's share of `rows` with its key for dummy rows."""
        masked, seed = self._mask_rows(rows, version), os.urandom(32)
        views = {Role.SHUFFLER: (masked, os.urandom(32)), Role.COSHUFFLER: (masked ^ rows, os.urandom(32))}
        first, second = (self._compute_share(np.vstack([view, sybil_rows]), seed, key) for view, key in views.values())
        return first ^ second, views

    def _score_one_shuffler(self, rows: Rows) -> dict[Attack, Scores]:
        batch = BitsShuffle(self._policy).shuffle([rows], [self._budget.level] * self._canary_count, self._rng)
        return self._score_as_analyzer(self._parse_rows(batch.data), ", one shuffler")

    def _parse_rows(self, data: Buffer) -> Rows:
        return np.frombuffer(data, np.uint8).reshape(self._policy.row_count, -1)

    def _mask_rows(self, rows: Rows, version: int) -> Rows:
        context = (bytes(32), bytes(32), bytes(32), version)
        keys = (masks.derive_mask_key(key, *context, os.urandom(masks.NONCE_BYTES)) for key in self._keys)
        masked = b"".join(masks.apply_mask(row.tobytes(), key) for row, key in zip(rows, keys, strict=True))
        return np.frombuffer(masked, np.uint8).reshape(rows.shape)

    def _compute_share(self, rows: Rows, seed: bytes, dummy_key: bytes) -> Rows:
        slots = range(len(rows))
        chunks = share.generate_share_chunks(self._policy, seed, dummy_key, slots, lambda _, columns: rows[:, columns])
        return np.hstack([self._parse_rows(chunk) for chunk in chunks])

    def _project_dummy_rows(self, key: bytes, slot_count: int) -> Scores:
        dummy_count, chunks = self._policy.row_count - slot_count, []
        for index in range(count_column_chunks(self._policy)):
            columns = get_column_chunk(self._policy, index)
            chunks.append(share.generate_dummy_rows(key, index, dummy_count, columns.stop - columns.start))
        return self._project_rows(np.hstack(chunks))

    def _project_rows(self, rows: Rows) -> Scores:
        counts = np.zeros(self._policy.row_length, np.uint16)
        add_column_counts(counts, rows)
        return self._decode_counts(counts, len(rows))

    def _decode_counts(self, counts: Counts, row_count: int) -> Scores:
        centred = counts.astype(np.float32) - np.float32(row_count / 2)
        return self._directions @ self._randomiser.rotation.apply_inverse(centred)[: self._policy.update_length]

    def _score_as_analyzer(self, batch: Rows, suffix: str = "") -> dict[Attack, Scores]:
        """Score by the sum of the decoded rows on each canary's axis and, in a full round, by their maximum."""
        scores = {(Role.ANALYZER, f"counts{suffix}"): self._project_rows(batch)}
        if self._canary_count == self._policy.cohort:
            decoded = self._randomiser.rotation.apply_inverse(self._centre_rows(batch))[:, : self._canary_count]
            scores[Role.ANALYZER, f"largest row{suffix}"] = decoded.max(axis=0)
        return scores

    def _centre_rows(self, rows: Rows) -> Scores:
        """Count each row's ones among the repeats of a rotated value, minus their mean for a zero update."""
        policy = self._policy
        bits = np.unpackbits(rows, axis=1).reshape(len(rows), policy.repeat_count, policy.rotated_length)
        ones: Scores = bits.sum(axis=1, dtype=np.uint8).astype(np.float32)
        ones -= np.float32(policy.repeat_count / 2)
        return ones


class SybilAttack(CanaryAttack):
    """The attacker holds every other key of the cohort, and its rows are all zeros: they add no noise."""

    def _score_round(self, rows: Rows, version: int) -> dict[Attack, Scores]:
        policy = self._policy
        sybil_rows = np.zeros((policy.cohort - self._canary_count, policy.row_bytes), np.uint8)
        batch, views = self._run_two_shufflers(rows, version, sybil_rows)
        sums = self._project_rows(batch)
        unpermuted_rows = batch[policy.unbiased_row_count :][: self._canary_count]
        levels = [self._budget.level] * policy.cohort
        counts_policy = policy.model_copy(update={"batch_form": "counts", "trusted_shuffler": True})
        data = BitsShuffle(counts_policy).shuffle([rows, sybil_rows], levels, self._rng).data
        counts = np.frombuffer(data, get_counts_dtype(policy))
        scores = {
            (Role.ANALYZER, "false clients"): sums,
            (Role.ANALYZER, "false clients, own slot"): np.vecdot(self._centre_rows(unpermuted_rows), self._axes),
            (Role.ANALYZER, "false clients, one shuffler"): self._decode_counts(counts, policy.row_count),
        }
        for role, (_, dummy_key) in views.items():
            scores[role, "false clients"] = sums - self._project_dummy_rows(dummy_key, policy.cohort)
        return scores
