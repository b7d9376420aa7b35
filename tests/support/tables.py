"""Tables in each format that a site may bring."""

import csv

import pyarrow
import pyarrow.parquet
import xlsxwriter


def write_rows(path, rows):
    """Write `rows`, the first of which is the header, in the format of the suffix of `path`."""
    if path.suffix == ".parquet":
        columns = {column[0]: list(column[1:]) for column in zip(*rows, strict=True)}
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
    elif path.suffix == ".xlsx":
        with xlsxwriter.Workbook(path) as workbook:
            sheet = workbook.add_worksheet()
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)
    return path
