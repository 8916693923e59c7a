"""YAML text to nodes, and back. Scalars stay text: the field's type decides later whether `1.10` is a number."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

import yaml
from yaml.scanner import ScannerError

from acc3d.errors import Acc3DError

SPECIAL_SPACE = re.compile("[\t\xa0\u2007\u202f\u3000]")
CODE_FENCE = re.compile(r"^```\w*\s*?$", re.MULTILINE)
DOUBLE_QUOTED = re.compile(r'"([^"\n]*\\[^"\n]*)"')
WINDOWS_DRIVE = re.compile(r"[A-Za-z]:\\(?!\\)")
# The escapes that JSON and YAML writers emit for a path. In `"scans\new"` the backslash is a path separator.
GENERATED_ESCAPE = re.compile(r"\\(?:[\\/]|$|x[0189A-F][0-9A-F]|x7F|x22|x5C|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8})")


class _Loader(yaml.SafeLoader):
    """Reads tabs and no-break spaces outside quotes as spaces, and Windows paths in double quotes literally."""

    def __init__(self, text: str) -> None:
        super().__init__(SPECIAL_SPACE.sub(" ", text))
        self.original_buffer = text + "\0"

    def scan_plain(self) -> yaml.ScalarToken:
        start_mark = self.get_mark()
        token = super().scan_plain()
        if SPECIAL_SPACE.search(self.original_buffer, start_mark.index, start_mark.index + len(token.value)):
            problem = f"{token.value!r} contains a tab or a no-break space: retype it, or quote the value to keep it"
            raise ScannerError(problem=problem, problem_mark=start_mark)
        return token

    def scan_flow_scalar(self, style: str) -> yaml.ScalarToken:
        match = DOUBLE_QUOTED.match(self.original_buffer, self.index)
        if match and (WINDOWS_DRIVE.match(match[1]) or "\\" in GENERATED_ESCAPE.sub("", match[1])):
            start_mark = self.get_mark()
            self.forward(len(match[0]))
            return yaml.ScalarToken(match[1], False, start_mark, self.get_mark(), style)
        normalized_buffer, self.buffer = self.buffer, self.original_buffer
        token = super().scan_flow_scalar(style)
        self.buffer = normalized_buffer
        return token


class _Dumper(yaml.SafeDumper):
    """Quotes every string value, so that none reads back as null or as a missing value."""

    ESCAPE_REPLACEMENTS: ClassVar[dict[str, str]] = {}  # type: ignore[misc]  # always hexadecimal, unlike `\n`

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        node = super().represent_mapping(tag, mapping, flow_style=False)
        for _, value_node in node.value:
            for item in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                if item.tag == self.DEFAULT_SCALAR_TAG:
                    item.style = "'" if item.value.isprintable() else '"'
        return node


def dump_yaml(mapping: dict[str, Any]) -> str:
    return yaml.dump(mapping, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=2**31)


def parse_yaml(text: str, source_name: str) -> yaml.Node | None:
    """Return the root node of the only document in `text`, or None if it is empty."""
    try:
        documents = [node for node in yaml.compose_all(text, _Loader) if node.value]
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Acc3DError(f"{source_name} is not valid YAML: line {line_number}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise Acc3DError(f"{source_name} is not valid YAML: {str(error).splitlines()[0]}") from None
    if len(documents) > 1:
        raise Acc3DError(f"{source_name} contains {len(documents)} YAML documents: remove the `---` between them")
    return documents[0] if documents else None


def read_yaml(path: Path, key_names: Collection[str]) -> yaml.Node | None:
    """Parse a file. Accept a Markdown code fence, tab indentation, and `name:1` or `name=1` for `key_names`."""
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise Acc3DError(f"{path} is not {error.encoding} text (byte {error.start}): save it as UTF-8") from None
    text = CODE_FENCE.sub("", re.sub(r"\r\n?", "\n", text))
    indent_width = min(map(len, re.findall(r"^ +(?=[\w-])", text, re.MULTILINE)), default=2)
    text = re.sub(r"^[ \t]+", lambda match: match[0].expandtabs(indent_width), text, flags=re.MULTILINE)
    key_pattern = "|".join(map(re.escape, key_names))
    text = re.sub(rf"^( *(?:{key_pattern}))(?::(?=\S)| *=)", r"\1: ", text, flags=re.MULTILINE)
    return parse_yaml(text, str(path))
