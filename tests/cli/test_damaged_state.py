"""Commands on a `state.db` that is corrupt, or on a disk that cannot hold it."""

import json
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from shufflefl_mq.deployment.keygen import create_party, generate_keys
from shufflefl_mq.errors import UserError
from shufflefl_mq.parties.shuffler.store import ShufflerStore
from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.verification.loadtest.scratch_disk import mount_scratch_disk

PAGE_BYTES = 16384


def create_state(role, directory=Path()):
    create_party(role, directory / role, generate_keys(role))
    return directory / role / "state.db"


def zero_page(content, page_index):
    return content[: page_index * PAGE_BYTES] + bytes(PAGE_BYTES) + content[(page_index + 1) * PAGE_BYTES :]


@pytest.mark.parametrize("role", [Role.SHUFFLER, Role.COSHUFFLER, Role.ANALYZER])
def test_any_zeroed_page_exits_2_naming_the_file(shufflefl, role):
    path = create_state(role)
    content = path.read_bytes()
    for page_index in range(len(content) // PAGE_BYTES):
        path.write_bytes(zero_page(content, page_index))
        for command in (role, "status"):
            assert f"{path} is damaged" in shufflefl(command, code=2)


@pytest.mark.parametrize("byte_count", [0, 50, 3 * PAGE_BYTES, 3 * PAGE_BYTES + 100])
def test_truncated_file_exits_2_naming_the_file(shufflefl, byte_count):
    path = create_state(Role.CLIENT)
    path.write_bytes(path.read_bytes()[:byte_count])
    assert f"{path} is damaged" in shufflefl("status", code=2)


def test_corruption_detected_after_opening_names_the_file(tmp_path):
    path = create_state(Role.SHUFFLER, tmp_path)
    with closing(sqlite3.connect(path)) as db:
        (page_number,) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = 'counters'").fetchone()
    path.write_bytes(zero_page(path.read_bytes(), page_number - 1))
    with pytest.raises(UserError, match=f"{path} is damaged"), ShufflerStore(path.parent, lock=False) as store:
        store.get_counters("dropped")


@pytest.fixture
def disk():
    with mount_scratch_disk() as disk:
        yield disk or pytest.skip("this user cannot mount a tmpfs")


def test_status_of_stopped_party_on_full_disk_names_the_disk(shufflefl, disk):
    create_state(Role.SHUFFLER, disk.path)
    with disk.fill():
        (line,) = json.loads(shufflefl(f"status --json --dir {disk.path}"))["attention"]
    assert line.startswith("shuffler: waiting for the disk")


def test_disk_without_free_inodes_is_not_reported_as_corruption(shufflefl, disk):
    path = create_state(Role.SHUFFLER, disk.path)
    inode_count = 1 + len(list(disk.path.rglob("*")))
    subprocess.run(["mount", "-o", f"remount,nr_inodes={inode_count}", disk.path], check=True)
    assert "No space left" in shufflefl(f"shuffler --state {path.parent}", code=1)
