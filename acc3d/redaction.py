"""Removal of private details from what users share: reports, benchmarks and bug reports."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

WORD_START = r"""(?<![^\s'"(=])"""
# The parent directories of a POSIX or Windows absolute path that starts a word.
PARENT_DIRECTORIES = re.compile(WORD_START + r"(?:/|[A-Za-z]:[\\/])(?:[^\s/\\]+[/\\])*(?=[^\s/\\,])")
PRIVATE_PATTERNS = {
    r"\b[a-z]+://\S+": "<url>",
    r"\bhf_[A-Za-z0-9]{16,}": "<token>",
    r"(?<![\w>./])(?:[A-Za-z]:\\|/)[^\s'\"]+": "<path>",  # absolute
}


def shorten_absolute_path(name: str) -> str:
    """Return the last component of `name` if it is an absolute path. Unlike in free text, it may contain spaces."""
    return Path(name).name if Path(name).is_absolute() else name


def redact_paths(text: str, roots: Iterable[Path] = ()) -> str:
    """Shorten each absolute path in `text`: to start at the name of one of `roots`, or else to its last component."""
    prefixes = {str(path): path.name for root in roots for path in (root.absolute(), root.resolve()) if path.name}
    if (home_directory := Path.home()).name:
        prefixes.setdefault(str(home_directory), "/~")  # a user name may contain spaces, which end a match
    return PARENT_DIRECTORIES.sub("", _replace_literals(text, prefixes, before=WORD_START))


def redact_record(value: Any, roots: Iterable[Path] = ()) -> Any:
    """Apply `redact_paths` to every string in a JSON value."""
    match value:
        case str():
            return redact_paths(value, roots) if "/" in value or "\\" in value else value
        case list():
            return [redact_record(item, roots) for item in value]
        case dict():
            return {key: redact_record(item, roots) for key, item in value.items()}
    return value


def redact_text(text: str, private_paths: Mapping[str, str | Path] | None = None) -> str:
    """Replace tokens, URLs and absolute paths. Each of `private_paths`, in any spelling, is replaced by its key.

    Unlike `redact_paths`, this keeps no file name, because a bug report is public.
    """
    from huggingface_hub import constants, get_token  # deferred: `acc3d infer` imports this module at startup

    paths = {"<home>": Path.home(), "<cwd>": Path.cwd(), "<cache>": constants.HF_HUB_CACHE, **(private_paths or {})}
    replacements = {token: "<token>"} if (token := get_token()) else {}
    for label, path in paths.items():
        expanded_path = Path(path).expanduser()
        hub_cache_name = str(path).replace("/", "--")
        spellings = (path, expanded_path, expanded_path.absolute(), expanded_path.resolve(), hub_cache_name)
        replacements |= {str(spelling): label for spelling in spellings if str(spelling).strip("./")}
    text = _replace_literals(text, replacements, before=r"(?<!\w)", after=r"(?!\w)")
    for pattern, label in PRIVATE_PATTERNS.items():
        text = re.sub(pattern, label, text)
    return text


def _replace_literals(text: str, replacements: Mapping[str, str], before: str = "", after: str = "") -> str:
    """Replace each key of `replacements` that lies between the assertions `before` and `after`. The longest wins."""
    if not replacements:
        return text
    alternatives = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    return re.sub(f"{before}(?:{alternatives}){after}", lambda match: replacements[match[0]], text)
