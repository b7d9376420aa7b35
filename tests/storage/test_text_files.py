import json
import os
import unicodedata
from pathlib import Path

import pytest

from shufflefl_mq.errors import UserError
from shufflefl_mq.storage.text_files import read_toml, write_secret


@pytest.mark.parametrize("values", [[f"E{code}.9" for code in range(500)], [0.5] * 500, ["a.b.c."] * 500])
def test_dots_in_values_do_not_count_as_key_parts(tmp_path, values):
    (path := tmp_path / "run.toml").write_text(f"codes = {json.dumps(values)}  # {'.' * 200}")
    assert read_toml(path) == {"codes": values}


@pytest.mark.parametrize("part", ["a.", "a . ", '"a\\"b".', "'a b'\t."])
def test_deep_key_is_rejected_before_parsing(tmp_path, part):
    (path := tmp_path / "run.toml").write_text(part * 200 + "a = 1")
    with pytest.raises(UserError, match="cannot nest"):
        read_toml(path)


def test_new_file_is_synced_before_its_rename_and_its_directories_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "client" / "invitation.toml", []
    monkeypatch.setattr(
        os,
        "fsync",
        lambda descriptor: synced.append((Path(f"/proc/self/fd/{descriptor}").readlink(), path.exists())),
    )
    write_secret(path, b"content")
    assert synced == [(path.with_name(".invitation.toml.new"), False), (path.parent, True), (tmp_path, True)]
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"content", 0o600)


@pytest.mark.parametrize("name", ["NO-BREAK SPACE", "LEFT DOUBLE QUOTATION MARK"])
def test_typographic_character_is_named(tmp_path, name):
    (path := tmp_path / "run.toml").write_text(f"rounds = 1\ntask = {unicodedata.lookup(name)}digits")
    with pytest.raises(UserError, match=f"line 2.*{name}"):
        read_toml(path)
