"""Overrides that give one setting several values, such as `edge.t_star=200,400,600`."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, get_args

from acc3d.errors import Acc3DError
from acc3d.settings.values import GROUPED_INTEGER, convert_value, is_list_type

MAX_SWEEP_SIZE = 256
LEADING_ZERO = re.compile(r",0\d")  # 2,000 and 0,05 are single numbers: no value of a list is written as 000 or 05
AMBIGUOUS_INTEGER, AMBIGUOUS_FLOAT = re.compile(r"[1-9]\d?,\d{3}"), re.compile(r"-?\d+,\d+(?:e-?\d+)?", re.IGNORECASE)


def split_values(key: str, annotation: Any, text: str) -> list[str]:
    """Return the values in an override's `text`. Lists and strings, which may contain commas, have only one."""
    value_types, stripped_text = {annotation, *get_args(annotation)}, text.strip()
    if is_list_type(annotation) or str in value_types:
        return [text]
    if stripped_text.startswith("[") and stripped_text.endswith("]"):
        stripped_text = stripped_text[1:-1]
    else:
        is_integer = int in value_types and GROUPED_INTEGER.fullmatch(stripped_text)
        is_float = float in value_types and AMBIGUOUS_FLOAT.fullmatch(stripped_text)
        if "," not in text or ((is_integer or is_float) and LEADING_ZERO.search(text)):
            return [text]
        if is_float or (is_integer and AMBIGUOUS_INTEGER.fullmatch(stripped_text)):
            number = stripped_text.replace(",", "." if is_float else "")
            raise Acc3DError(f"{key}={text} is one number or a sweep of two: write {key}={number} or '{key}=[{text}]'")
    values = [value.strip() for value in stripped_text.split(",")]
    converted_values = [convert_value(key, annotation, None if value == "null" else value) for value in values]
    if len(set(converted_values)) < len(values):
        raise Acc3DError(f"the sweep {key}={text} has the same value twice")
    return values


def expand_sweep(overrides: Sequence[str], types: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the overrides of each combination of values, by a name for its directory. With no sweep, the name is "".

    `types` has each setting's annotation. As always, a key's last override replaces the earlier ones.
    """
    choices: dict[str, list[str]] = {}  # by key
    for override in overrides:
        name, separator, text = override.partition("=")
        key = name.rstrip("?").strip()
        choices.pop(key, None)
        if separator and key in types and (values := split_values(key, types[key], text)) != [text]:
            choices[key] = values
    if (run_count := math.prod(map(len, choices.values()))) > MAX_SWEEP_SIZE:
        raise Acc3DError(f"the sweep over {', '.join(choices)} has {run_count} runs, but the limit is {MAX_SWEEP_SIZE}")
    runs = {}
    for combination in product(*choices.values()):
        selected_values, run_overrides = dict(zip(choices, combination, strict=True)), []
        for override in overrides:
            name = override.partition("=")[0]
            value = selected_values.get(name.rstrip("?").strip())
            run_overrides.append(override if value is None else f"{name}={value}")
        runs["_".join(f"{key}-{value}" for key, value in selected_values.items())] = run_overrides
    return runs
