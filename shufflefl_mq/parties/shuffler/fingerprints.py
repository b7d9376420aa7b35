"""Report fingerprints, and the keys known to have equivocated or exhausted their budgets."""

from blake3 import blake3

from shufflefl_mq.storage.database import Database

FINGERPRINT_TABLES = """
CREATE TABLE fingerprints (
    version INTEGER NOT NULL, client INTEGER NOT NULL, fingerprint BLOB NOT NULL, PRIMARY KEY (version, client)
) WITHOUT ROWID;
CREATE TABLE copied_keys (client INTEGER PRIMARY KEY);
CREATE TABLE spent_keys (client INTEGER PRIMARY KEY);
"""

_RETAINED_VERSION_COUNT = 64
_FINGERPRINT_BYTES = 8
_HAS_BUDGET = "NOT revoked AND same_as IS NULL AND taken < ? AND client NOT IN spent_keys"


class ReportFingerprints:
    """Three tables of the shuffler's store. Writes run inside its transaction."""

    def __init__(self, db: Database) -> None:
        self._db = db

    def record_fingerprint(self, client: int, version: int, ciphertext: bytes) -> None:
        """Store the hash of a report's first chunk. Its random nonce keeps the hash independent of the row."""
        statement = "INSERT OR IGNORE INTO fingerprints VALUES (?, ?, ?)"
        self._db.defer_write(statement, version, client, _compute_fingerprint(ciphertext))

    def is_conflicting_report(self, client: int, version: int, ciphertext: bytes) -> bool:
        """Return whether a different first chunk is recorded for `client` and `version`."""
        query = "SELECT count(*) FROM fingerprints WHERE version = ? AND client = ? AND fingerprint != ?"
        return bool(self._db.query_scalar(query, version, client, _compute_fingerprint(ciphertext)))

    def prune_fingerprints(self, current_version: int) -> None:
        """Delete the fingerprints of old versions."""
        self._db.execute("DELETE FROM fingerprints WHERE version < ?", (current_version - _RETAINED_VERSION_COUNT,))

    def record_equivocation(self, client: int) -> bool:
        """Flag `client` for sending two reports on one version, and return whether the flag is new."""
        return bool(self._db.execute("INSERT OR IGNORE INTO copied_keys VALUES (?)", (client,)).rowcount)

    def count_equivocating_keys(self) -> int:
        """Count the flagged keys that are not revoked."""
        query = "SELECT count(*) FROM copied_keys JOIN roster USING (client) WHERE NOT revoked"
        return int(self._db.query_scalar(query))

    def record_exhausted_key(self, client: int) -> None:
        """Flag `client` as out of budget. Its report count would not show that if the broker lost a report."""
        self._db.defer_write("INSERT OR IGNORE INTO spent_keys VALUES (?)", client)

    def count_exhausted_keys(self) -> int:
        """Count the keys that have sent their last report."""
        return int(self._db.query_scalar("SELECT count(*) FROM spent_keys"))

    def count_clients_with_budget(self, max_reports: int) -> int:
        """Count the enrolled clients that may still report."""
        return int(self._db.query_scalar(f"SELECT count(*) FROM roster WHERE {_HAS_BUDGET}", max_reports))

    def count_possible_reports(self, max_reports: int, population: int) -> int:
        """Count the clients that have a pending report, have budget left, or are yet to enrol."""
        can_join = f"({_HAS_BUDGET}) OR (NOT revoked AND client IN (SELECT client FROM held))"
        query = f"SELECT count(*), total({can_join}) FROM roster WHERE same_as IS NULL"
        enrolled_count, possible_count = self._db.execute(query, (max_reports,)).fetchone()
        return int(possible_count + max(0, population - enrolled_count))


def _compute_fingerprint(ciphertext: bytes) -> bytes:
    return blake3(ciphertext).digest(_FINGERPRINT_BYTES)
