"""The layers of a run's settings: YAML files, a config object, and `key=value` overrides."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from acc3d.errors import Acc3DError
from acc3d.settings.schema import collect_settings
from acc3d.settings.values import RawValue, convert_value, is_list_type
from acc3d.settings.yaml_text import parse_yaml, read_yaml

EXTENDS_KEY = "extends"
REQUIRED_VALUE = "???"  # in a file: a later layer must give the value
YAML_TAG_PREFIX = "tag:yaml.org,2002:"
# A saved config.yaml lists every setting, except those that were added in a later release.
SNAPSHOT_MIN_KEY_FRACTION = 0.75
SNAPSHOT_SUFFICIENT_KEY_COUNT = 80  # the first release saved more, however many settings there are now


@dataclass
class Layer:
    """Values by dotted key, which replace those of earlier layers."""

    values: dict[str, Any] = field(default_factory=dict)
    required_keys: set[str] = field(default_factory=set)
    explicit_keys: set[str] = field(default_factory=set)  # each must have an effect on the run
    path: Path | None = None


class LayerParser:
    """Parses and type-checks the settings of the dataclass instance `defaults`.

    With `only_keys`, other settings are skipped, whether or not they exist.
    """

    def __init__(self, defaults: Any, only_keys: Collection[str] | None = None) -> None:
        self.only_keys = only_keys
        self.types = {key: setting.annotation for key, setting in collect_settings(defaults).items()}
        self.sections = {key[:index] for key in self.types for index, character in enumerate(key) if character == "."}

    def parse_config(self, config: Any) -> Layer:
        layer = Layer()
        for key, setting in collect_settings(config).items():
            value = setting.value
            text = [str(item) for item in value] if isinstance(value, list | tuple) else str(value)
            layer.values[key] = convert_value(key, self.types[key], None if value is None else text)
        return layer

    def parse_overrides(self, overrides: Sequence[str]) -> Layer:
        """A later override replaces an earlier one. `key?=value` is allowed to have no effect."""
        layer = Layer()
        for override in overrides:
            name, separator, text = override.partition("=")
            if not (separator and name):
                raise Acc3DError(f"{override!r} is not a setting: write key=value, with no spaces")
            values = self._parse_override(name.rstrip("?").strip(), text)
            layer.values |= values
            if not name.endswith("?"):
                layer.explicit_keys |= values.keys()
        return layer

    def parse_file(self, path: Path) -> tuple[Layer, str | None]:
        """Return the file's own layer, and the name of the file or preset that it extends."""
        key_names = {EXTENDS_KEY, *self.types, *(name for key in self.types for name in key.split("."))}
        root = read_yaml(path, key_names)
        if not isinstance(root, yaml.MappingNode):
            raise Acc3DError(f"{path} must hold settings, such as `seed: 1`, but is empty or not a mapping")
        layer = Layer(path=path)
        try:
            for key, node in self._flatten_mapping(root, "").items():
                if node.value == REQUIRED_VALUE and not getattr(node, "style", None):
                    layer.required_keys.add(key)
                else:
                    layer.values[key] = self._convert_node(key, node)
        except Acc3DError as error:
            raise Acc3DError(f"{path}: {error}") from None
        parent_name = layer.values.pop(EXTENDS_KEY, None)
        if len(layer.values) < min(SNAPSHOT_MIN_KEY_FRACTION * len(self.types), SNAPSHOT_SUFFICIENT_KEY_COUNT):
            layer.explicit_keys = set(layer.values)
        return layer, parent_name

    def _is_skipped(self, key: str) -> bool:
        return self.only_keys is not None and key not in (EXTENDS_KEY, *self.only_keys)

    def _parse_override(self, key: str, text: str) -> dict[str, Any]:
        if self._is_skipped(key):
            return {}
        if key in self.sections:
            nodes = self._flatten_node(key, parse_yaml(text, key) or yaml.SequenceNode("", []))
            return {name: self._convert_node(name, node) for name, node in nodes}
        self._require_known_key(key)
        if is_list_type(self.types[key]) and text.lstrip().startswith("["):
            return {key: self._convert_node(key, parse_yaml(text, key) or yaml.SequenceNode("", []))}
        return {key: convert_value(key, self.types[key], None if text == "null" else text)}

    def _flatten_mapping(
        self, mapping: yaml.MappingNode, prefix: str, ancestors: tuple[yaml.Node, ...] = ()
    ) -> dict[str, yaml.Node]:
        """Return the value nodes by dotted key. Keys from a YAML merge (`<<`) have the lowest precedence."""
        merged_nodes: dict[str, yaml.Node] = {}
        nodes: dict[str, yaml.Node] = {}
        for key_node, value_node in mapping.value:
            if key_node.value == "<<":
                for base in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                    if not isinstance(base, yaml.MappingNode) or base in ancestors:
                        raise Acc3DError(f"`<<` on line {_get_line_number(key_node)} must name another mapping")
                    merged_nodes = self._flatten_mapping(base, prefix, (*ancestors, base)) | merged_nodes
                continue
            for key, node in self._flatten_node(f"{prefix}{key_node.value}", value_node):
                previous_node = nodes.setdefault(key, node)
                if _get_raw_value(key, previous_node) != _get_raw_value(key, node):
                    line_numbers = f"{_get_line_number(previous_node)} and {_get_line_number(node)}"
                    raise Acc3DError(f"duplicate key {key}, with different values on lines {line_numbers}")
        return merged_nodes | nodes

    def _flatten_node(self, key: str, node: yaml.Node) -> Iterator[tuple[str, yaml.Node]]:
        if self._is_skipped(key):
            return
        if key not in self.sections:
            if key != EXTENDS_KEY:
                self._require_known_key(key)
            yield key, node
        elif isinstance(node, yaml.MappingNode):
            yield from self._flatten_mapping(node, f"{key}.").items()
        elif node.value != "":  # a section whose settings are all commented out is valid
            example_key = next(name for name in self.types if name.startswith(f"{key}."))
            raise Acc3DError(f"{key} is a section, not a setting: set one of its keys, such as {example_key}")

    def _convert_node(self, key: str, node: yaml.Node) -> Any:
        return convert_value(key, self.types.get(key, str | None), _get_raw_value(key, node))

    def _require_known_key(self, key: str) -> None:
        if key not in self.types:
            suggestions = [name for name in self.types if name.endswith(f".{key}")]
            suggestions = suggestions or get_close_matches(key, self.types, n=1)
            hint = f" Did you mean {' or '.join(suggestions)}?" if suggestions else ""
            raise Acc3DError(f"there is no setting {key!r}.{hint}")


def _get_line_number(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def _get_raw_value(key: str, node: yaml.Node) -> RawValue:
    if isinstance(node, yaml.SequenceNode):
        return [_get_scalar_text(key, item) for item in node.value]
    text = _get_scalar_text(key, node)
    return None if text and node.tag == f"{YAML_TAG_PREFIX}null" else text


def _get_scalar_text(key: str, node: yaml.Node) -> str:
    if not (isinstance(node, yaml.ScalarNode) and node.tag.startswith(YAML_TAG_PREFIX)) or "python/" in node.tag:
        raise Acc3DError(f"{key} on line {_get_line_number(node)} is not a plain value. If it is text, quote it")
    if node.style in ("|", ">"):
        return node.value.rstrip("\n")
    has_typographic_quotes = not node.style and node.value[:1] + node.value[-1:] in ("\u201c\u201d", "\u2018\u2019")
    return node.value[1:-1] if has_typographic_quotes else node.value
