"""Assigning each person's data to a key. Under a second key, the same data would spend a second budget."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset

from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.client.ledger.persons import KeyBinding, bind_keys
from shufflefl_mq.parties.client.ledger.store import Ledger
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.sites.datasets import MAPPING_ID_SOURCE, SiteDatasets


@dataclass(frozen=True)
class KeyAssignment:
    """A proposed assignment, which has no effect until `save_to_ledger`."""

    site: SiteDatasets
    dataset_indices: Sequence[int | None]
    """For each key, its index in `site.datasets`, or None if it is unassigned or its person was removed."""
    binding: KeyBinding
    reset: bool
    """Whether it replaces the stored assignment, which is allowed only while the ledger is unused."""

    @property
    def datasets(self) -> list[Dataset[Any] | None]:
        """Each key's dataset, or None."""
        return [None if index is None else self.site.datasets[index] for index in self.dataset_indices]

    def describe_client(self, client: int) -> str:
        """Name the data of the key at index `client` for an error message."""
        index = self.dataset_indices[client]
        return f"client {client}" if index is None else self.site.describe_dataset(index)

    def save_to_ledger(self, ledger: Ledger) -> None:
        """Store the assignment. This must precede any report that relies on it."""
        # A file with no usable row is more likely an error than the removal of every person.
        removed_keys = self.binding.removed_keys if self.site.ids else []
        if self.reset:
            removed_keys = list(range(len(self.dataset_indices)))
        if len(self.site.files) > 1:
            ledger.data_names_hash = _hash_file_names(self.site)
        ledger.bind_persons(self.site.person_column, self.binding, reset=self.reset, removed_keys=removed_keys)


def assign_keys(ledger: Ledger, run: Run, site: SiteDatasets) -> KeyAssignment:
    """Propose an assignment. A changed id source raises; suspect ids and too few keys go to the validation report."""
    key_count, is_unused = len(ledger.get_public_keys()), ledger.is_unused(run)
    has_changed = site.person_column != ledger.person_column
    # Keys with equal reserved budgets are interchangeable, so between runs they may be given ids.
    if (
        has_changed
        and not is_unused
        and (ledger.person_column is not None or ledger.has_reported(run) or not ledger.are_keys_interchangeable())
    ):
        stored, requested = _describe_id_source(ledger.person_column), _describe_id_source(site.person_column)
        raise UserError(
            f"{ledger.directory} identifies people by {stored}, not {requested}, "
            "and a change could give them second budgets. Give the data as before"
        )
    reset = is_unused and (has_changed or ledger.get_latest_version() < 0)
    if site.person_column is None:
        _validate_dataset_order(ledger, site, key_count, is_unused)
        return KeyAssignment(site, range(key_count), bind_keys({}, (), 0), reset)

    binding = ledger.persons.compute_binding(site.ids, key_count, reset=reset, legacy_ids=site.legacy_ids)
    add_error = site.validation_report.add_error
    if binding.rounded_id_count:
        add_error(
            f"{binding.rounded_id_count:,} new ids equal those of removed people, but for rounding to 15 digits by a "
            "spreadsheet; write them as before. If one is another person's, prefix it with a letter"
        )
    if binding.ids_have_changed:
        add_error(
            f"{len(binding.added_ids) + binding.keyless_person_count:,} ids are new to {ledger.directory} and "
            f"{len(binding.removed_keys):,} are gone, so they seem to have changed their form; change them back. "
            "If these are other people, create a separate directory for them"
        )
    if binding.keyless_person_count:
        hint = "" if is_unused else "omit the new people, and in the next run "
        shortage = f"the {key_count:,} keys in {ledger.directory} are {binding.keyless_person_count:,} too few"
        add_error(f"{shortage} for these people; {hint}add keys with `shufflefl join --keys`, or use a new directory")
    index_by_key = {binding.keys[person]: index for index, person in enumerate(site.ids) if person in binding.keys}
    return KeyAssignment(site, list(map(index_by_key.get, range(key_count))), binding, reset)


def _validate_dataset_order(ledger: Ledger, site: SiteDatasets, key_count: int, is_unused: bool) -> None:
    if len(site.datasets) != key_count:
        raise UserError(
            f"{ledger.directory} holds {key_count} keys, so the data must be a list or a directory of as many "
            f"entries, not {len(site.datasets)}"
        )
    if len(site.files) > 1 and not is_unused and ledger.data_names_hash not in (None, _hash_file_names(site)):
        directory = site.files[0].parent
        raise UserError(f"the names in {directory} have changed since the first report, so keys and data do not match")


def _hash_file_names(site: SiteDatasets) -> str:
    return hashlib.sha256(repr([path.name for path in site.files]).encode()).hexdigest()


def _describe_id_source(person_column: str | None) -> str:
    if person_column is None:
        return "the order of their data"
    return "the ids of a mapping" if person_column == MAPPING_ID_SOURCE else f"the column {person_column!r}"
