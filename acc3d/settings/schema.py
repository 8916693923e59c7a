"""Constraints on the fields of a settings dataclass, declared as `typing.Annotated` metadata.

    @dataclass
    class MyConfig:
        steps: Annotated[int, POSITIVE, RESUMABLE] = 100

A subclass that redeclares a field inherits the field's metadata. A number with no `Range` must not be negative.
Metadata on a section, which is a field that holds another dataclass, applies to all of its settings.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache
from typing import Any, get_type_hints


@dataclass(frozen=True)
class Range:
    """The interval of a number, or of each number in a list. NaN and infinities are always rejected."""

    minimum: float = 0
    maximum: float = math.inf
    exclude_minimum: bool = False
    exclude_maximum: bool = False

    def describe_violation(self, value: float) -> str | None:
        """Return the requirement that `value` violates, or None."""
        if not -math.inf < value < math.inf:
            return "a finite number"
        if value < self.minimum:
            return f"at least {self.minimum}" if self.minimum else "a number that is not negative"
        if self.exclude_minimum and value == self.minimum:
            return f"above {self.minimum or 'zero'}"
        if value > self.maximum or (self.exclude_maximum and value == self.maximum):
            return f"below {self.maximum}" if self.exclude_maximum else f"at most {self.maximum}"
        return None


@dataclass(frozen=True)
class Resumable:
    """The setting may differ from a checkpoint's value when a run resumes."""


@dataclass(frozen=True)
class Requires:
    """The setting has an effect only if `predicate` is true for the top-level config."""

    predicate: Callable[[Any], object]
    description: str  # completes "... has no effect unless"
    exempt_keys: tuple[str, ...] = ()  # dotted keys in the annotated section


POSITIVE = Range(exclude_minimum=True)
FRACTION = Range(maximum=1)
EMA_DECAY = Range(maximum=1, exclude_maximum=True)
RESUMABLE = Resumable()


@dataclass(frozen=True)
class Setting:
    """A field of a settings dataclass, under its dotted key."""

    key: str
    annotation: Any  # without `Annotated`
    metadata: tuple[object, ...]
    value: Any

    def get_metadata[Marker](self, marker_type: type[Marker]) -> list[Marker]:
        return [marker for marker in self.metadata if isinstance(marker, marker_type)]


@cache
def _get_field_types(schema: Any) -> dict[str, tuple[Any, tuple[object, ...]]]:
    """Return each field's type, and its `Annotated` metadata from `schema` and all base classes."""
    types = get_type_hints(schema)
    declarations = [get_type_hints(base, include_extras=True) for base in schema.__mro__]

    def collect_metadata(name: str) -> tuple[object, ...]:
        markers = (marker for hints in declarations for marker in getattr(hints.get(name), "__metadata__", ()))
        return tuple(dict.fromkeys(markers))

    return {field.name: (types[field.name], collect_metadata(field.name)) for field in fields(schema)}


def collect_settings(config: Any, prefix: str = "", inherited: tuple[object, ...] = ()) -> dict[str, Setting]:
    """Return the leaf settings of `config` by dotted key."""
    settings: dict[str, Setting] = {}
    schema: Any = type(config)
    for name, (annotation, own_metadata) in _get_field_types(schema).items():
        key, value, metadata = prefix + name, getattr(config, name), (*inherited, *own_metadata)
        if is_dataclass(value):
            settings |= collect_settings(value, f"{key}.", metadata)
        else:
            settings[key] = Setting(key, annotation, metadata, value)
    return settings


def find_range_errors(config: Any) -> Iterator[str]:
    """Yield a message for each number of `config` that is outside its field's `Range`."""
    for key, setting in collect_settings(config).items():
        values = setting.value if isinstance(setting.value, list) else [setting.value]
        for number in (value for value in values if isinstance(value, int | float)):
            for interval in setting.get_metadata(Range) or [Range()]:
                if requirement := interval.describe_violation(number):
                    yield f"{key} must be {requirement}, not {number}"


def find_unused_settings(config: Any) -> dict[str, str]:
    """Return the description of the first unmet `Requires` for each dotted key of `config` that has one."""
    unused_settings: dict[str, str] = {}
    for key, setting in collect_settings(config).items():
        for requirement in setting.get_metadata(Requires):
            if key not in requirement.exempt_keys and not requirement.predicate(config):
                unused_settings.setdefault(key, requirement.description)
    return unused_settings


def replace_settings[Config](config: Config, values: Mapping[str, Any]) -> Config:
    """Return a copy of `config` with `values`, which are given by dotted key."""
    original: Any = config
    changes = {key: value for key, value in values.items() if "." not in key}
    for name in {key.partition(".")[0] for key in values.keys() - changes.keys()}:
        prefix = f"{name}."
        section_values = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        changes[name] = replace_settings(getattr(config, name), section_values)
    return replace(original, **changes)


def can_change_on_resume(config: Any, key: str) -> bool:
    """Return whether the dotted `key` of `config` is declared `RESUMABLE`, or has no effect."""
    setting = collect_settings(config).get(key)
    return setting is not None and (RESUMABLE in setting.metadata or key in find_unused_settings(config))
