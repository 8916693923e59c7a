"""Conversion of a setting's text to the type of its field."""

import re
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from acc3d.errors import Acc3DError

type RawValue = str | list[str] | None

TRUE_STRINGS = ("true", "yes", "y", "on", "1")
FALSE_STRINGS = ("false", "no", "n", "off", "0")
GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}([, ]\d{3})+")
DOT_GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}\.\d{3}")  # 12.000 is 12 or 12000, depending on the locale


def is_list_type(annotation: Any) -> bool:
    return get_origin(_remove_optional(annotation)) is list


def convert_value(key: str, annotation: Any, raw_value: RawValue) -> Any:
    """Return `raw_value` as an instance of `annotation`. A string is returned unchanged."""
    is_optional = NoneType in get_args(annotation)
    value_type = _remove_optional(annotation)
    if raw_value is None:
        if not is_optional:
            raise Acc3DError(f"{key} cannot be null: give a value, or omit the setting")
        return None
    if isinstance(raw_value, str) and not raw_value.strip():
        raise Acc3DError(f"{key} is empty: give a value{', or null for none' if is_optional else ''}")
    if is_list_type(value_type):
        items = [item.strip() for item in raw_value.split(",")] if isinstance(raw_value, str) else raw_value
        return [convert_value(key, get_args(value_type)[0], item) for item in items]
    if isinstance(raw_value, list):
        raise Acc3DError(f"{key} takes one value, not a list. In YAML, quote a value that starts with [")
    if get_origin(value_type) is Literal:
        return _parse_choice(key, raw_value, {str(choice).lower(): choice for choice in get_args(value_type)})
    if value_type is bool:
        return _parse_choice(key, raw_value, dict.fromkeys(TRUE_STRINGS, True) | dict.fromkeys(FALSE_STRINGS, False))
    if value_type is int:
        return _parse_integer(key, raw_value.strip())
    if value_type is float:
        return _parse_float(key, raw_value.strip())
    if value_type is str:
        return raw_value
    raise TypeError(f"setting {key} has type {annotation}: use bool, int, float, str, Literal, or a list of one")


def _remove_optional(annotation: Any) -> Any:
    if get_origin(annotation) not in (Union, UnionType):
        return annotation
    members = [member for member in get_args(annotation) if member is not NoneType]
    return members[0] if len(members) == 1 else annotation


def _parse_choice(key: str, text: str, choices: dict[str, Any]) -> Any:
    if (normalized_text := text.strip().lower()) not in choices:
        raise Acc3DError(f"{key} must be one of {', '.join(choices)}, not {text!r}")
    return choices[normalized_text]


def _parse_integer(key: str, text: str) -> int:
    if GROUPED_INTEGER.fullmatch(text):
        return int(re.sub("[, ]", "", text))
    with suppress(ValueError):
        return int(text, 16 if text.lower().startswith("0x") else 10)
    with suppress(ValueError):
        if float(text).is_integer() and not DOT_GROUPED_INTEGER.fullmatch(text):
            return int(float(text))
    raise Acc3DError(f"{key} must be an integer, such as 12000, not {text!r}")


def _parse_float(key: str, text: str) -> float:
    with suppress(ValueError):
        if not GROUPED_INTEGER.fullmatch(text):  # the comma of 1,500 is a decimal or a thousands separator
            return float(text.replace(",", "."))
    raise Acc3DError(f"{key} must be a number, such as 0.5 or 1e-4, not {text!r}")
