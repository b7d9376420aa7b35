"""The base of every value that is read from a run file or an invitation."""

from collections.abc import Callable, Mapping
from difflib import get_close_matches
from numbers import Integral
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, ValidationInfo, field_validator

from shufflefl_mq.errors import UserError

_TOML_MESSAGES = {
    "missing": "is missing",
    "model_type": "must be a table of keys",
    "tuple_type": "must be a list in square brackets",
}


class Schema(BaseModel):
    """A frozen value that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: str) -> Self:
        """Validate `values`, or raise a `UserError` with one line per error, each prefixed with `source`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            lines = (f"{source}: {cls._describe_error(detail)}" for detail in error.errors())
            raise UserError("\n".join(dict.fromkeys(lines))) from None

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Rebuild and validate the value with `update`, so that no cached property survives."""
        explicit_values = {name: value for name, value in self if name in self.model_fields_set}
        return self.model_validate(explicit_values | dict(update or {}))

    @field_validator("*", mode="wrap")
    @classmethod
    def _validate_field(cls, value: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
        """Accept numpy's integers. Report the whole range of a field with `ge` and `le`, not one bound."""
        try:
            return validate(int(value) if isinstance(value, Integral) and not isinstance(value, int) else value)
        except ValidationError:
            schema = TypeAdapter(cls.model_fields[str(info.field_name)].rebuild_annotation()).json_schema()
            match schema.get("anyOf", [schema]):
                case [{"type": kind, "minimum": low, "maximum": high}, *others]:
                    noun, spec = ("an integer", ",") if kind == "integer" else ("a number", "g")
                    literals = "".join(f', or "{other["const"]}"' for other in others if "const" in other)
                    raise ValueError(f"must be {noun} from {low:{spec}} to {high:{spec}}{literals}") from None
            raise

    @classmethod
    def _describe_error(cls, error: Mapping[str, Any]) -> str:
        path = [part for part in error["loc"] if isinstance(part, str)]
        message = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
        message = _TOML_MESSAGES.get(error["type"], message)
        if (" number" in message or "an integer" in message) and _has_quoted_number(error["input"]):
            message += ", without quotes"
        if error["type"] == "extra_forbidden":
            valid_keys = cls._list_keys(path[:-1])
            matches = get_close_matches(path[-1], valid_keys, 1)
            hint = f"did you mean {matches[0]}?" if matches else f"the keys here are {', '.join(valid_keys)}"
            message = f"unknown key; {hint}"
        return f"{'.'.join(path)}: {message}" if path else message

    @classmethod
    def _list_keys(cls, path: list[str]) -> list[str]:
        table: Any = cls
        for key in path:
            inner = table.model_fields[key].annotation
            table = next(t for t in (inner, *getattr(inner, "__args__", ())) if hasattr(t, "model_fields"))
        return list(table.model_fields)


def _has_quoted_number(value: object) -> bool:
    values = value if isinstance(value, list) else [value]
    return any(isinstance(item, str) and item[:1].isdigit() for item in values)
