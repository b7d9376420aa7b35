"""A table's public schema, which travels in the invitation and in a model file."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal
from itertools import combinations
from numbers import Real
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BeforeValidator, Field, model_validator

from shufflefl_mq.errors import UserError
from shufflefl_mq.schema import Schema

MAX_INPUTS = 10_000
MAX_PAIR_COUNT = 2000
MAX_BOUND = 1e15
_EXACT_INTEGER_LIMIT = 1e15  # A spreadsheet keeps 15 digits of a number.


def _validate_numbers(value: Any) -> Any:
    """Convert a list of names, which may include tables of ranges, to one table."""
    if not isinstance(value, list | tuple):
        return value
    if not all(isinstance(item, str | Mapping) for item in value):
        raise ValueError('must be a list of names, such as ["age"], or a table of ranges, such as { age = [0, 120] }')
    return dict(pair for item in value for pair in ({item: ()} if isinstance(item, str) else item).items())


def _validate_range(value: Any) -> tuple[float, ...]:
    if value is None or (isinstance(value, list | tuple) and not value):
        return ()
    bounds = list(value) if isinstance(value, Sequence) else []
    if len(bounds) != 2 or not all(
        isinstance(bound, Real) and -MAX_BOUND <= cast(float, bound) <= MAX_BOUND for bound in bounds
    ):
        raise ValueError("must be a range of two numbers, such as [0, 120], neither beyond 1e15, or [] for none")
    low, high = map(float, bounds)
    if not low < high or math.isinf(2 / (high - low)):
        raise ValueError(f"a range must increase, but {high:g} is not above {low:g}")
    return low, high


def _validate_categories(value: Any) -> tuple[str, ...]:
    if isinstance(value, str) or not isinstance(value, Sequence) or not 1 <= len(value) <= MAX_INPUTS:
        raise ValueError(f'must be a list of 1 to {MAX_INPUTS:,} values, such as ["no", "yes"]')
    texts = [cell_to_text(item).strip() if isinstance(item, str | Real) else "" for item in value]
    if not all(texts):
        raise ValueError("each value must be a number or some text; an empty cell needs no value of its own")
    if repeated := [text for text, count in Counter(texts).items() if count > 1]:
        raise ValueError(f"lists {repeated[0]!r} twice")
    return tuple(texts)


ColumnName = Annotated[str, Field(min_length=1, max_length=200)]
Range = Annotated[tuple[float, ...], BeforeValidator(_validate_range)]
BoundedFloat = Annotated[float, Field(ge=-10 * MAX_BOUND, le=10 * MAX_BOUND)]
Block = Annotated[tuple[BoundedFloat, ...], Field(max_length=MAX_INPUTS)]


class Encoding(Schema):
    """How raw cells become a model's inputs. `init` fixes their layout, and the statistics rounds fit `blocks`."""

    curve_count: Literal[1, 2, 4]
    """The inputs for each number, beside its missing flag. The first is linear, and a user's model has no other."""
    factors: tuple[Annotated[int, Field(ge=0)], ...] = Field(default=(), max_length=MAX_PAIR_COUNT + 1)
    """Indices of inputs. The product of each two from different columns is an input too."""
    pair_scale: float = Field(default=0.0, ge=0, le=1)
    """The scale of those products."""
    blocks: Mapping[ColumnName, Block] = {}
    """For a category, each value's frequency. For a number, its knots, their masses and its missing rate."""
    target_shift: BoundedFloat = 0.0
    """The correction of a regression's intercept, in standard deviations of the target."""


class Table(Schema):
    """A table's columns: the numbers, the values of each category, and the one to predict."""

    target: ColumnName
    """The column to predict. One under `numbers` makes a regression, and one under `categories` a classification."""
    numbers: Annotated[Mapping[ColumnName, Range], BeforeValidator(_validate_numbers)] = {}
    """The numeric columns: `["age", "bmi"]`, or with optional public ranges, `{ age = [0, 120], bmi = [] }`."""
    categories: Mapping[ColumnName, Annotated[tuple[str, ...], BeforeValidator(_validate_categories)]] = {}
    """Each categorical column with all of its values, such as `smoker = ["no", "yes"]`."""
    metric: str | tuple[str, ...] | None = None
    """As for a `Task`. The default is "r2" for a numeric target, "auc" for two classes, and otherwise "accuracy"."""
    encoding: Encoding | None = None
    """Set by `init`. In a run or model without it, each number is scaled from its range to [-1, 1]."""

    @property
    def input_columns(self) -> list[str]:
        """Return the feature columns in input order. They are sorted, because a run's keys have no order."""
        return sorted({*self.numbers, *self.categories} - {self.target})

    @property
    def columns(self) -> list[str]:
        """Return the input columns, followed by the target."""
        return [*self.input_columns, self.target]

    @property
    def main_inputs(self) -> list[tuple[str, int]]:
        """Return each input before the pairs, as its column and its position in that column's inputs."""
        number_inputs = range(1 + (self.encoding.curve_count if self.encoding else 1))
        widths = {column: len(self.categories.get(column, number_inputs)) for column in self.input_columns}
        return [(column, position) for column, width in widths.items() for position in range(width)]

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """Return the two indices in `main_inputs` of each product."""
        inputs, factors = self.main_inputs, self.encoding.factors if self.encoding else ()
        return [(left, right) for left, right in combinations(factors, 2) if inputs[left][0] != inputs[right][0]]

    @property
    def input_names(self) -> list[str]:
        """Return a name for each of the model's inputs."""
        names, curve_numbers = [], range(2, 1 + (self.encoding.curve_count if self.encoding else 1))
        for column in self.input_columns:
            if column in self.numbers:
                names += [column, *(f"{column}, curve {number}" for number in curve_numbers), f"{column} is missing"]
            else:
                names += [f"{column} = {value}" for value in self.categories[column]]
        return names + [f"{names[left]} * {names[right]}" for left, right in self.pairs]

    @property
    def classes(self) -> tuple[str, ...]:
        """Return the target's values in output order, or none for a regression."""
        return self.categories.get(self.target, ())

    def get_bounds(self, column: str) -> tuple[float, float]:
        """Return the range of the number `column`, or without one the widest range."""
        low, high = self.numbers[column] or (-MAX_BOUND, MAX_BOUND)
        return low, high

    def validate_person_column(self, person_column: str | None) -> None:
        """Raise `UserError` if `person_column` is blank or is a column that the model uses."""
        if person_column is not None and normalise_column_name(person_column) in map(
            normalise_column_name, ["", *self.numbers, *self.categories]
        ):
            raise UserError(f"person: {person_column!r} cannot hold ids; name a column that the model does not use")

    @model_validator(mode="after")
    def _validate_columns(self) -> Self:
        columns = [*self.numbers, *self.categories]
        keys = Counter(map(normalise_column_name, columns))
        if repeated := [column for column in columns if keys[normalise_column_name(column)] > 1]:
            raise ValueError(f"the column {repeated[0]!r} is described twice; keep one")
        if self.target not in columns:
            raise ValueError(f"target: list {self.target!r} under numbers, for a regression, or under categories")
        if len(self.classes) == 1:
            raise ValueError(f"target: {self.target!r} needs at least two values to tell apart")
        input_count = sum(len(self.categories.get(column, range(2))) for column in self.input_columns)
        if not 1 <= input_count <= MAX_INPUTS:
            raise ValueError(
                f"the columns beside the target must make 1 to {MAX_INPUTS:,} inputs, not {input_count:,}: "
                "two for a number, and one for each value of a category"
            )
        return self

    @model_validator(mode="after")
    def _validate_encoding(self) -> Self:
        if self.encoding and max(self.encoding.factors, default=0) >= len(self.main_inputs):
            raise ValueError(f"encoding.factors: must be below {len(self.main_inputs)}, the number of main inputs")
        for column, block in self.encoding.blocks.items() if self.encoding else ():
            knot_count = len(block) // 2 if column in self.numbers else 0
            length = 2 * min(max(knot_count, 2), 64) + 1 if knot_count else len(self.categories.get(column, ()))
            if not 0 < len(block) == length or not all(0 <= value <= 1.001 for value in block[knot_count:]):
                raise ValueError(f"encoding.blocks: the entry for {column!r} does not fit that column")
        return self


class TableSettings(Table):
    """A run file's `[table]`: the schema, and for a simulation the data file and its id columns."""

    data: str | None = None
    """The file with every person's rows, for a simulation. It is never copied into an invitation."""
    person: ColumnName | None = None
    """The column of person ids in `data`. Without it, a simulation partitions the rows at random."""
    site: ColumnName | None = None
    """The column of `data` that names each row's site."""

    @property
    def description(self) -> Table:
        """Return the public part: the schema without `data`, `person` and `site`."""
        return Table.model_validate(self.model_dump(include=set(Table.model_fields)))


def cell_to_text(value: object) -> str:
    """Convert a typed cell to the text that a CSV file would hold."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value)) if abs(value) < _EXACT_INTEGER_LIMIT else f"{value:.16e}"
    if isinstance(value, Decimal):
        return f"{value:f}".rstrip("0").rstrip(".") if "." in f"{value:f}" else f"{value:f}"
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return "" if value is None else str(value)


def normalise_column_name(name: str) -> str:
    """Return `name` without case, whitespace, underscores and hyphens, for comparison."""
    return re.sub(r"[\s_-]+", "", fold_text(name))


def normalise_unicode(text: str) -> str:
    """Return `text` in NFKC form, without format characters."""
    if text.isascii():
        return text
    # Format characters are invisible: a byte-order mark, a zero-width space, a soft hyphen.
    return "".join(item for item in unicodedata.normalize("NFKC", text) if unicodedata.category(item) != "Cf")


def fold_text(text: str) -> str:
    """Normalise the Unicode form, case and whitespace of `text`."""
    return " ".join(normalise_unicode(text).casefold().split())
