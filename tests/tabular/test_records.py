import random
import re
from decimal import Decimal

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.table_schema import Table
from shufflefl_mq.tabular.records import read_records
from shufflefl_mq.tasks.table_task import records_to_dataset

TABLE = Table(
    target="admitted",
    numbers={"age": (0, 100), "income": (0, 10_000)},
    categories={"town": ["Zürich", "Leeds"], "admitted": [False, True]},
)
HEADER = ["id", "age", "income", "town", "admitted"]
ROWS = [[7, 25, 1250.5, "Zürich", True], [7, 150, None, "Leeds", False], [12, 50, 2.125, None, False]]
CLEAN = "id,age,income,town,admitted\n7,25,1250.5,Zürich,True\n7,150,,Leeds,False\n12,50,2500,,False\n"
FORMATS = ["site.csv", "site.parquet", "site.xlsx"]


def read_table(path, content=None, person="id"):
    if content is not None:
        path = path / "site.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_records(TABLE, path, person_column=person)


def get_ids(records):
    return [records.people[owner][1] for owner in records.owner_indices]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_inputs_from_the_description_alone(write_table, name):
    records = read_table(write_table(name, [HEADER, *ROWS]))
    assert TABLE.input_names[:3] == ["age", "age is missing", "income"]
    expected = [[-0.5, 0, -0.7499, 0, 1, 0], [1, 0, 0, 1, 0, 1], [0, 0, -0.999575, 0, 0, 0]]
    np.testing.assert_allclose(records_to_dataset(records).tensors[0], expected, atol=1e-6)
    assert (records.targets.tolist(), get_ids(records)) == ([1, 0, 0], ["7", "7", "12"])
    report = records.validation_report
    assert (report.errors, report.clamped_counts, report.missing_counts) == ([], {"age": 1}, {"income": 1, "town": 1})


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Admissions, 2024\n\n" + CLEAN + "\n,,,,\n  \n",
        "sep=;\n" + CLEAN.replace(",", ";").replace("1250.5", "1.250,5"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", ").replace("1250.5", '"1,250.5"').replace("2500", "2 500"),
        CLEAN.upper().replace(",,", ",N/A,").replace("Ü", "U\u0308"),
        CLEAN.replace("True", "1").replace("False", "no").replace("\n7,", "\n7.0,"),
        CLEAN + "Total,225,3750.5,,\n",
        b"".join(b"Jos\xe9," + line for line in CLEAN.encode().splitlines(keepends=True)),
    ],
)
def test_export_variants_parse_like_the_clean_file(tmp_path, content):
    clean, saved = read_table(tmp_path, CLEAN), read_table(tmp_path, content)
    assert saved.validation_report.errors == []
    assert (saved.values.tolist(), saved.targets.tolist()) == (clean.values.tolist(), clean.targets.tolist())
    assert get_ids(saved) == get_ids(clean)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("site.csv", text) for text in ("1234567", "001234567", " 1234567.0 ", "1,234,567", "123 4567", "1234567E0")],
        *[("site.parquet", value) for value in (1234567, 1234567.0, Decimal("1234567.000"), b"1234567")],
        *[("site.xlsx", value) for value in (1234567, "01234567", "\u200b1234567")],
    ],
)
def test_id_parses_identically_from_every_format(write_table, name, value):
    assert get_ids(read_table(write_table(name, [HEADER, [value, *ROWS[0][1:]]]))) == ["1234567"]


def test_a_negative_id_loses_its_leading_zeros_too(write_table):
    for name, value in (("site.csv", "-007"), ("site.xlsx", -7)):
        assert get_ids(read_table(write_table(name, [HEADER, [value, *ROWS[0][1:]]]))) == ["-7"]


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("town", pyarrow.array([b"Leeds", b"L\xe9eds", None]).view(pyarrow.string())),
        ("id", pyarrow.array([b"1", b"\xe9", b"3"]).view(pyarrow.string())),
        ("age", pyarrow.array([None, 2**31 - 1, None], pyarrow.date32())),
    ],
)
def test_a_parquet_cell_that_cannot_be_decoded_counts_as_missing(tmp_path, column, cells):
    valid_columns = {
        "id": [1, 2, 3],
        "age": [1] * 3,
        "income": [1] * 3,
        "town": ["Leeds"] * 3,
        "admitted": [True] * 3,
    }
    pyarrow.parquet.write_table(pyarrow.table(valid_columns | {column: cells}), tmp_path / "site.parquet")
    records = read_table(tmp_path / "site.parquet")
    assert get_ids(records) == (["1", "3"] if column == "id" else ["1", "2", "3"])
    assert f"row 2, column '{column}'" in records.validation_report.errors[0]


def test_undecodable_workbook_cell_drops_only_its_row(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "site.xlsx") as book:
        sheet = book.add_worksheet()
        for number, row in enumerate([HEADER, *ROWS]):
            sheet.write_row(number, 0, row)
        sheet.write(1, 1, 1e20, book.add_format({"num_format": "[h]:mm:ss"}))
    records = read_table(tmp_path / "site.xlsx")
    assert get_ids(records) == ["7", "12"]
    assert "row 2: " in records.validation_report.errors[0]


def test_long_ids_keep_every_digit(write_table):
    rows = [[2**60 + step, *ROWS[0][1:]] for step in (0, 1)]
    for name in FORMATS[:2]:
        assert get_ids(read_table(write_table(name, [HEADER, *rows]))) == [str(2**60), str(2**60 + 1)]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("site.csv", text) for text in ("1.23457E+17", "1.10", "125.000", "", "2-Jan", "12:30:00", "Total")],
        ("site.xlsx", 2**60),
        ("site.parquet", float(2**60)),
        ("site.parquet", np.float32(2**24 + 1)),
    ],
)
def test_id_that_saving_may_have_changed_is_rejected(write_table, name, value):
    records = read_table(write_table(name, [HEADER, [value, *ROWS[0][1:]]]))
    assert records.people == []
    assert "column 'id'" in records.validation_report.errors[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("12,50,1,York,False", "row 5, column 'town': 'York' is not one of 'Zürich', 'Leeds'"),
        ("12,50,1,Leeds,maybe", "row 5, column 'admitted': 'maybe' is not one of"),
        ("12,old,1,Leeds,False", "row 5, column 'age': 'old' is not a number"),
        ("12,inf,1,Leeds,False", "'inf' is not a number"),
        ("12,1_0,1,Leeds,False", "'1_0' is not a number"),
        ('12,50,"1,250",Leeds,False', "'1,250' could be 1.25 or 1250"),
    ],
)
def test_a_bad_cell_is_named_and_counts_as_missing(tmp_path, row, message):
    records = read_table(tmp_path, CLEAN + row)
    expected = read_table(tmp_path, CLEAN + re.sub('York|maybe|old|inf|1_0|"1,250"', "", row))
    assert (get_ids(records), records.values.tolist()) == (get_ids(expected), expected.values.tolist())
    assert get_ids(records)[:3] == ["7", "7", "12"]
    with pytest.raises(UserError) as exception_info:
        records.validation_report.raise_if_invalid()
    assert message in str(exception_info.value)


def test_conflicting_raw_ids_exclude_only_that_person(tmp_path):
    records = read_table(tmp_path, CLEAN + "012,50,1,Leeds,False")
    assert get_ids(records) == ["7", "7"]
    assert "'012' and '12' (row 4)" in records.validation_report.errors[0]


def test_malformed_row_is_excluded(tmp_path):
    records = read_table(tmp_path, CLEAN + '1,3,50,1,Leeds,False\n4,"5"0,1,Leeds,False\n9,50,1,Leeds,False\n')
    assert get_ids(records) == ["7", "7", "12", "9"]
    assert [message.split(", ")[1][:5] for message in records.validation_report.errors] == ["row 5", "row 6"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("income", "incomes"), r"row 1: there is no column 'income' \(is it 'incomes'\?\)"),
        (CLEAN.replace("admitted", "admitted,age"), "several columns are named 'age'"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "is empty"),
    ],
)
def test_unusable_csv_is_rejected(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause):
        read_table(tmp_path, content)


@pytest.mark.parametrize("name", FORMATS[1:])
def test_corrupt_file_is_rejected(tmp_path, name):
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(UserError, match="cannot read"):
        read_table(tmp_path / name)


def test_a_person_s_inputs_do_not_depend_on_other_rows(tmp_path):
    rng = random.Random(0)
    cells = ["1,5", "1.5", "1.250", "2,125", "1.250,5", "1,250.5", "", "x", "1e9", "Leeds"]
    first_person = "id;age;income;town;admitted\n1;1.250;2,5;leeds;1\n"
    expected = read_table(tmp_path, first_person).values.tolist()
    for _ in range(30):
        others = (f"{person};{';'.join(rng.choices(cells, k=3))};0\n" for person in range(2, 6))
        records = read_table(tmp_path, first_person + "".join(others))
        assert records.values[records.owner_indices == records.people.index(("", "1"))].tolist() == expected
