"""Parsing a person's id identically from every format. An id that parsed differently would get a second budget."""

import re
from numbers import Integral
from uuid import UUID

from shufflefl_mq.errors import UserError
from shufflefl_mq.protocol.table_schema import cell_to_text, normalise_unicode
from shufflefl_mq.tabular import cells
from shufflefl_mq.tabular.cells import InvalidCellError, quote_cell, strip_text_marker

# Labels that are also given names, such as Max and Suma, are omitted.
_SUMMARY_LABEL_PATTERN = re.compile(
    r"\W*(?:(?:.+ |grand|sub|sous-)?total[esi]?(?: \D+)?|(?:gesamt|zwischen)(?:summe|ergebnis)|(?:ins)?gesamt|summe?"
    r"|mean|average|avg|median|overall|count|minimum|maximum|std(?:\.? ?dev)?|mittelwert|durchschnitt|somme|moyenne"
    r"|médiane|promedio|totaal|gemiddelde|totalt|razem|toplam|итого|всего|合計|合计|总计|総計|평균|합계|平均)"
    r" ?(?:\(.*\))?\W*"
)
_MAX_LABEL_LENGTH = 80
_INEXACT_NUMBER_PATTERN = re.compile(r"[+-]?(\d*[.,]\d+|\d+([.,]\d*)?e[+-]\d+)", re.A)
# A spreadsheet reads the code 12E3 as 12000, and keeps this many digits of any number.
_EXPONENT_PATTERN = re.compile(r"(\d{1,30})e(\d{1,2})", re.A | re.I)
_SPREADSHEET_DIGITS = 15
_MONTH_PATTERN = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DATE_PATTERN = re.compile(
    rf"\d{{4}}-[01]\d-[0-3]\d([\d:.]{{8,}})?|\d\d:\d\d:\d\d|\d\d?/\d\d?/\d{{4}}|\d\d?-{_MONTH_PATTERN}|{_MONTH_PATTERN}-\d\d",
    re.A,
)


def is_summary_label(cell: str) -> bool:
    """Test whether `cell` labels a row that summarises others, as `Total:`, `Gesamt` and `Median` do."""
    return len(cell) <= _MAX_LABEL_LENGTH and bool(_SUMMARY_LABEL_PATTERN.fullmatch(normalise_unicode(cell).casefold()))


def parse_raw_id(cell: str) -> str:
    """Strip what saving adds to an id: spaces, a text marker, and an integer's decimal point or separators."""
    if cell.isascii() and cell.isdecimal():
        return cell
    cells.validate_encoding(cell)
    marked_text = "".join(normalise_unicode(cell).split())
    text = strip_text_marker(marked_text)
    if integer := cells.INTEGER_PATTERN.fullmatch(text):
        return integer[1] or re.sub("[.,]", "", integer[2])
    if text.casefold() in cells.MISSING_VALUE_TOKENS:
        raise InvalidCellError("there is no id; give the row its person's id, or remove it")
    if is_summary_label(cell) or is_summary_label(text):
        raise InvalidCellError(f"{quote_cell(cell)} is a summary of other rows and not a person; remove the row")
    is_inexact, is_date = _INEXACT_NUMBER_PATTERN.fullmatch(text.lower()), _DATE_PATTERN.fullmatch(text.lower())
    if text != marked_text:
        # The marker prevented conversion, so a decimal or a date is as it was typed.
        return marked_text if is_inexact or is_date else text
    if is_inexact:
        raise InvalidCellError(
            f"{quote_cell(cell)} is a decimal or rounded number, which another file could spell differently; "
            "store ids as text, or as integers of up to 15 digits"
        )
    if is_date:
        raise InvalidCellError(f"{quote_cell(cell)} is a date or a time, perhaps a converted id; store ids as text")
    return text


def normalise_id(raw_id: str) -> str:
    """Return the canonical id, since spreadsheets drop leading zeros and exports differ in case."""
    if raw_id[:1] in ("+", "-") and (raw_id[1:].isdecimal() or _EXPONENT_PATTERN.fullmatch(raw_id[1:])):
        return "-" * (raw_id[0] == "-" and normalise_id(raw_id[1:]) != "0") + normalise_id(raw_id[1:])
    if power := _EXPONENT_PATTERN.fullmatch(raw_id):
        digits = str(int(power[1]) * 10 ** int(power[2]))
        if len(digits) <= _SPREADSHEET_DIGITS:
            return digits
    return (raw_id.lstrip("0") or "0") if raw_id.isdecimal() else raw_id.casefold()


def get_legacy_id(cell: str) -> str | None:
    """Return the id that a ledger of release 0.2.0 holds for `cell`, if it kept a text marker, and otherwise None."""
    text = "".join(normalise_unicode(cell).split())
    return text.casefold() if strip_text_marker(text) != text else None


def list_rounded_ids(person_id: str) -> tuple[str, ...]:
    """Return a long numeric id rounded down and up to a spreadsheet's precision."""
    sign, digits = "-" * person_id.startswith("-"), person_id.removeprefix("-")
    if not (digits.isascii() and digits.isdecimal() and len(digits) > _SPREADSHEET_DIGITS):
        return ()
    prefix, zeros = int(digits[:_SPREADSHEET_DIGITS]), "0" * (len(digits) - _SPREADSHEET_DIGITS)
    return f"{sign}{prefix}{zeros}", f"{sign}{prefix + 1}{zeros}"


def parse_id_argument(value: object) -> str:
    """Apply `parse_raw_id` to an id from Python or the command line. Raise `UserError` if it is invalid."""
    # Any other object's text may hold its address, and so change from one start to the next.
    if isinstance(value, bool) or not isinstance(value, str | Integral | float | UUID):
        raise UserError(f"an id must be text or an integer, not a {type(value).__name__}")
    try:
        return parse_raw_id(cell_to_text(value))
    except InvalidCellError as error:
        raise UserError(f"not an id: {error}") from None


def normalise_id_argument(value: object) -> str:
    """Return the canonical form of an id from Python or the command line."""
    return normalise_id(parse_id_argument(value))


def describe_id_conflict(raw_id: str, other_raw_id: str) -> str:
    """Return the error message for two raw ids with one canonical form."""
    return (
        "ids that a spreadsheet could make alike count as one; spell them alike if they are one person, "
        f"and differently if not: {quote_cell(raw_id)} and {quote_cell(other_raw_id)}"
    )
