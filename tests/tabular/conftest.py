import pytest

from tests.support.tables import write_rows


@pytest.fixture
def write_table(tmp_path):
    return lambda name, rows: write_rows(tmp_path / name, rows)
