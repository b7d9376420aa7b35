"""Real-world table formats: each is read correctly, or its error names the cause."""

import csv
import io
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter

from shufflefl_mq.protocol.table_schema import Table
from shufflefl_mq.tabular.cells import InvalidCellError, NumberParser
from shufflefl_mq.tabular.header import UnusableTableError
from shufflefl_mq.tabular.records import MISSING_VALUE, read_records

TABLE = Table(target="cost", numbers={"age": (0, 100), "cost": (0, 2000)})
HEADER = ["id", "age", "cost"]


@pytest.fixture
def read_csv(tmp_path):
    def write_and_read(content, table=TABLE, person="id"):
        (path := tmp_path / "site.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_records(table, path, person_column=person)

    return write_and_read


def get_targets(records):
    return {
        person: records.targets[rows].tolist()
        for (_, person), rows in zip(records.people, records.group_rows_by_person(), strict=True)
    }


def create_lines(note_index, notes, person_count=500, separator=","):
    """Person n has cost n. `notes` maps a person to the raw text of an unused column."""
    rows = [[*HEADER], *([str(person), "40", str(person)] for person in range(1, person_count + 1))]
    for person, row in enumerate(rows):
        row.insert(note_index, notes.get(person, "note"))
    return [separator.join(row) + "\n" for row in rows]


def write_workbook(path, rows_by_sheet, edit=lambda workbook: None):
    with xlsxwriter.Workbook(path) as workbook:
        for name, rows in rows_by_sheet.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
        edit(workbook)
    return path


@pytest.mark.parametrize("note_index", range(4))
@pytest.mark.parametrize("closing_person", [11, 12, 400, None])
@pytest.mark.parametrize("opening_note", ['"tall', '"tall, thin'])
def test_unmatched_quote_drops_only_its_line(read_csv, note_index, closing_person, opening_note):
    records = read_csv("".join(create_lines(note_index, {10: opening_note, closing_person: "5'11\""})))
    assert get_targets(records) == {str(person): [person] for person in range(1, 501) if person != 10}
    assert records.validation_report.error_count == 1
    assert "line 11 has an unmatched quote" in records.validation_report.errors[0]


@pytest.mark.parametrize("note_index", range(4))
@pytest.mark.parametrize(
    "note",
    ["one\ntwo", "a, b, c, d\ne, f, g, h\ni, j", '\n\nsaid "hi"\r\n', "1\n2\n3", "x" * 200_000],
    ids=len,
)
def test_multi_line_and_long_cells_are_read(read_csv, note_index, note):
    quoted = '"' + note.replace('"', '""') + '"'
    records = read_csv("".join(create_lines(note_index, dict.fromkeys([1, 127, 128, 200], quoted), 200)))
    assert get_targets(records) == {str(person): [person] for person in range(1, 201)}
    assert records.validation_report.errors == []


def test_multi_line_cells_in_the_header_and_at_both_ends_of_a_row_are_read(read_csv):
    records = read_csv('"first\nnote",id,age,cost,last\n"a\nb",1,40,5,"c\nd"\n,2,40,6,\n')
    assert (get_targets(records), records.validation_report.errors) == ({"1": [5], "2": [6]}, [])


@pytest.mark.parametrize(
    ("separator", "cells", "message"),
    [
        (",", ['"1.250,5"', "15.000"], "row 3, column 'cost': '15.000' may have a thousands separator"),
        (",", ["950", "15.000"], "row 3, column 'cost': '15.000' may have"),
        (",", ["950", '"75,000"'], "row 3, column 'cost': '75,000' could be 75 or 75000"),
        (";", ["950", "75,000"], "row 3, column 'cost': '75,000' may have"),
        ("\t", ["950.25", "75,125"], "row 3, column 'cost': '75,125' may have"),
        (";", ["950,25", "75.125"], "row 3, column 'cost': '75.125' may have"),
    ],
)
def test_a_mark_that_may_separate_thousands_is_an_error(read_csv, separator, cells, message):
    rows = [HEADER, *([str(person), "40", cell] for person, cell in enumerate(cells))]
    records = read_csv("".join(separator.join(row) + "\n" for row in rows))
    assert message in records.validation_report.errors[0]


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        (",", ["15.000", "950.125"], [15, 950.125]),
        (",", ["0", "15.125", "2.5"], [0, 15.125, 2.5]),
        (";", ["0", "75,250", "2,5", "1,250E+03"], [0, 75.25, 2.5, 1250]),
    ],
)
def test_three_decimals_are_read_in_a_consistent_column(read_csv, separator, cells, expected):
    rows = [HEADER, *(["1", "40", cell] for cell in cells)]
    records = read_csv("".join(separator.join(row) + "\n" for row in rows))
    assert (get_targets(records), records.validation_report.errors) == ({"1": expected}, [])


@pytest.mark.parametrize("allow_decimal_comma", [False, True])
def test_the_fast_number_path_agrees_with_reading_one_cell(allow_decimal_comma):
    rng, parser, compared_count = random.Random(0), NumberParser((0, 100)), 0
    fragments = ["1", "0", "25", "250", "250", ",", ".", " ", "-", "e", "_", "NA", "\N{ARABIC-INDIC DIGIT TWO}"]
    for _ in range(5000):
        cell = "".join(rng.choices(fragments, k=rng.randint(0, 5)))
        if not np.isinf(value := parser.parse_cells([cell, rng.choice(["1", "1,5"])], allow_decimal_comma)[0]):
            try:
                expected = parser.parse_cell(cell, allow_decimal_comma)
            except InvalidCellError:
                expected = np.nan
            np.testing.assert_equal(value, expected, cell)
            compared_count += 1
    assert compared_count > 1000


@pytest.mark.parametrize(
    ("cell", "person", "legacy_id"),
    [
        ('="01"', "1", '="01"'),
        ('"=""01"""', "1", '="01"'),
        ("'1041", "1041", "'1041"),
        ("'P-7", "p-7", "'p-7"),
        ("'+4412", "4412", "'+4412"),
        ("O'Neil", "o'neil", None),
        ("'1.10", "'1.10", None),
    ],
)
def test_a_text_marker_is_not_part_of_an_id(read_csv, cell, person, legacy_id):
    records = read_csv(f'id,age,cost\n{cell},="40",\'5\n')
    assert (get_targets(records), records.validation_report.errors) == ({person: [5]}, [])
    assert records.legacy_ids.get(person) == legacy_id


@pytest.mark.parametrize(
    "label",
    ["Total:", "Gesamt", "Median", "TOTAL (n=3)", "Leeds Total", "Total général", "合計", "Grand total"],
)
def test_summary_row_is_excluded_with_an_error(read_csv, label):
    records = read_csv(f"id,age,cost\n1,40,1\n2,40,2\n3,40,3\n{label},120,6\n")
    assert list(get_targets(records)) == ["1", "2", "3"]
    assert "row 5, column 'id'" in records.validation_report.errors[0]


@pytest.mark.parametrize(("label", "person"), [("Max", "id"), ("Yhteensä", "id"), ("Total:", None)])
def test_another_probable_summary_row_is_an_error(read_csv, label, person):
    records = read_csv(f"id,age,cost\n1,40,1\n2,40,2\n3,40,3\n{label},120,6\n", person=person)
    assert f"row 5: {label!r} seems to label a summary" in records.validation_report.errors[0]


def test_ids_that_resemble_a_summary_label_are_people(read_csv):
    people = ["max", "sum-001", "total7", "meaney", "count 3"]
    records = read_csv("id,age,cost\n" + "".join(f"{person},40,1\n" for person in people))
    assert (len(records.people), records.validation_report.errors) == (len(people), [])


@pytest.mark.parametrize("header", [["id", "age", "cost (EUR)"], ["ID", "age (years)", "cost (EUR)"], HEADER])
def test_a_second_sheet_with_a_similar_header_is_an_error(tmp_path, header):
    path = write_workbook(tmp_path / "site.xlsx", {"2023": [HEADER, [1, 40, 5]], "2024": [header, [2, 40, 6]]})
    with pytest.raises(UnusableTableError, match="'2023' and '2024' both seem to hold"):
        read_records(TABLE, path, person_column="id")


def test_unrelated_sheets_are_ignored_even_with_a_far_cell(tmp_path):
    sheets = {"notes": [["note"]], "data": [HEADER, [1, 40, 5]], "names": [["id", "name"], [1, "Ann"]]}
    path = write_workbook(
        tmp_path / "site.xlsx", sheets, lambda workbook: workbook.worksheets()[0].write("XFD1048576", "x")
    )
    records = read_records(TABLE, path, person_column="id")
    assert (get_targets(records), records.validation_report.errors) == ({"1": [5]}, [])


def test_a_merged_value_is_in_each_of_its_rows(tmp_path):
    def merge_cells(workbook):
        sheet = workbook.worksheets()[0]
        sheet.merge_range("B1:D1", "Costs")
        sheet.merge_range("B3:B5", 1)
        sheet.merge_range("C3:C4", 75)

    rows = [[], [None, *HEADER], *([None, None, None, cost] for cost in (5, 6, 7)), [None, 2, None, 8]]
    records = read_records(
        TABLE, write_workbook(tmp_path / "site.xlsx", {"data": rows}, merge_cells), person_column="id"
    )
    assert (get_targets(records), records.validation_report.errors) == ({"1": [5, 6, 7], "2": [8]}, [])
    assert records.values.tolist() == [[0.5], [0.5], [MISSING_VALUE], [MISSING_VALUE]]


def test_a_header_merged_over_two_rows_is_read(tmp_path):
    def merge_cells(workbook):
        workbook.worksheets()[0].merge_range("A1:A2", "id")
        workbook.worksheets()[0].merge_range("B1:C1", "Measures")

    sheets = {"data": [[], [None, "age", "cost"], [1, 40, 5]]}
    records = read_records(TABLE, write_workbook(tmp_path / "site.xlsx", sheets, merge_cells), person_column="id")
    assert (get_targets(records), records.validation_report.errors) == ({"1": [5]}, [])


@pytest.mark.parametrize("partition_columns", [None, ["age"], ["id", "age"]])
def test_a_parquet_dataset_is_read_from_a_directory(tmp_path, partition_columns):
    table = pyarrow.table({"id": ["a/1", "b2", "b2"], "age": [75, None, None], "cost": [5, 6, 7]})
    pyarrow.parquet.write_to_dataset(table, path := tmp_path / "site.parquet", partition_cols=partition_columns)
    (path / "_SUCCESS").touch()
    records = read_records(TABLE, path, person_column="id")
    assert (get_targets(records), records.validation_report.errors) == ({"a/1": [5], "b2": [6, 7]}, [])
    assert sorted(records.values.tolist()) == [[MISSING_VALUE], [MISSING_VALUE], [0.5]]


def test_a_dataset_file_that_lacks_a_column_is_named(tmp_path, write_table):
    write_table("part-0.parquet", [HEADER, [1, 40, 5]])
    write_table("part-1.parquet", [["id", "cost"], [2, 6]])
    with pytest.raises(UnusableTableError, match=r"part-1\.parquet, row 1: there is no column 'age'"):
        read_records(TABLE, tmp_path, person_column="id")


def test_a_cp1252_header_names_the_encoding(read_csv):
    table = Table(target="cost", numbers={"Größe": (0, 250), "cost": (0, 10)})
    with pytest.raises(UnusableTableError, match="header is not UTF-8 text, so it has no column 'Größe'"):
        read_csv("id,Größe,cost\n1,180,5\n".encode("cp1252"), table)


@pytest.mark.parametrize("person", ["id", None])
@pytest.mark.parametrize("name", ["site.csv", "site.xlsx"])
@pytest.mark.parametrize("rows", [[[7, 41, "positive"]], [[7, 41, "positive", "extra"]] * 3, [[7, 30, "negative"]]])
def test_a_data_row_cannot_pass_as_the_header(write_table, name, person, rows):
    table = Table(target="positive", numbers={"41": (0, 1), "positive": (0, 1)})
    with pytest.raises(UnusableTableError, match="row 1: there is no column '41', 'positive'"):
        read_records(table, write_table(name, [["id", "age", "hiv"], *rows]), person_column=person)


@pytest.mark.parametrize("person", ["id", None])
@pytest.mark.parametrize(
    "content",
    [
        "Costs, 2024\n\nid,age,cost\n1,40,5\n",
        "Costs, 2024\nid;age;cost\n1;40,0;5,0\n",
        "Site:,Leeds,\nYear:,2024,\nBy:,Ann,\nid,age,cost\n1,40,5\n",
        ",id,age,cost\n0,1,40,5\n",
        "id,age,cost,2023,2024\n1,40,5,a;b,c;d\n",
    ],
)
def test_header_is_detected_below_titles(read_csv, content, person):
    records = read_csv(content, person=person)
    assert (records.targets.tolist(), records.validation_report.errors) == ([5], [])


def mutate_line(line, rng):
    fragments = ['"', '"', '""', ",", ";", "\t", "\n", "\r", "\0", "\udce9", "'", ".000", ",5", "e999", " ", ""]
    text = line.removesuffix("\n")
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(text))
        text = text[:start] + rng.choice(fragments) + text[start + rng.choice([0, 0, 1, 3]) :]
    return text + "\n"


@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_mutating_one_line_changes_no_other_person(read_csv, separator, quoting):
    rng = random.Random(0)

    def format_row(row):
        csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator="\n").writerow(row)
        return text.getvalue()

    def get_rows(lines):
        records = read_csv("".join(lines).encode(errors="surrogateescape"))
        rows = np.column_stack([records.values, records.targets])
        return {
            person: rows[indices].tolist()
            for (_, person), indices in zip(records.people, records.group_rows_by_person(), strict=True)
        }

    for _ in range(100):
        order, people = rng.sample(range(4), 4), [f"p{letter * 6}7" for letter in "abcdef"]
        notes = ["plain", "a, b; c", "two\nlines", 'said "hi"', "", "5'11\""]
        rows = [
            [*HEADER, "note"],
            *([person, rng.randint(1, 99), rng.randint(1, 99) / 4, rng.choice(notes)] for person in people),
        ]
        lines = [format_row([row[index] for index in order]) for row in rows]
        if quoting == csv.QUOTE_MINIMAL:
            lines = [line.replace('"5\'11"""', "5'11\"") for line in lines]
        expected = get_rows(lines)
        assert list(expected) == people
        index = rng.randrange(len(people))
        lines[index + 1] = mutate_line(lines[index + 1], rng)
        actual, others = get_rows(lines), people[:index] + people[index + 1 :]
        assert [actual.get(person) for person in others] == [expected[person] for person in others], "".join(lines)
