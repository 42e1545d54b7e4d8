"""The format of `odin.toml`: reading it, and changing one key in place.

The file is flat, so it is parsed a line at a time. That gives each error its line, and lets an
edit keep everything else, even in a file that has a mistake in it.
"""

import functools
import json
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from odin.config.settings import KEYS, ConfigError, parse, parse_key
from odin.utils.files import atomic_write, decode_text

_ASSIGNMENT = re.compile(
    r"""(?P<head>\s*(?:odin\s*\.\s*)?["']?\s*(?P<key>\w+)\s*["']?\s*[=:]\s*)"""
    r"""(?P<value>[^#]*?)(?P<tail>\s*(?:#.*)?)""",
    re.IGNORECASE,
)


@functools.lru_cache(maxsize=16)
def parse_file(path: str, content: bytes) -> dict[str, Any]:
    """The settings in a file's content, in normal form. Errors name `path` and the line."""
    settings: dict[str, Any] = {}
    for number, line in enumerate(_lines(path, content), start=1):
        try:
            for key, value in _entries(line).items():
                add_setting(settings, key, value)
        except ConfigError as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
    return settings


def add_setting(settings: dict[str, Any], key: str, value: object) -> None:
    """Check a setting and add it to those of one source, which must not contradict itself."""
    key, value = parse_key(key), parse(key, value)
    if settings.setdefault(key, value) != value:
        raise ConfigError(f"{key} is given twice, as {settings[key]!r} and {value!r}. Keep one.")


def write_setting(path: str, key: str, value: object) -> str:
    """Set one key in the file, creating it if need be. Returns the assignment as written.

    Comments, other keys and line endings stay; the file is written as UTF-8.
    """
    key, literal = parse_key(key), _literal(key, value)
    content = Path(path).read_bytes() if Path(path).exists() else b""
    assignment = f"{key} = {literal}"
    lines, found = [], False
    for line in _lines(path, content):
        match = _ASSIGNMENT.fullmatch(line)
        if match and match["key"].lower() == key:
            lines.append(assignment + match["tail"])
            found = True
        else:
            lines.append(line)
    if not found:
        lines.append(assignment)
    ending = "\r\n" if b"\r" in content else "\n"
    with atomic_write(path) as file:
        file.write("".join(line + ending for line in lines).encode())
    return assignment


def _literal(key: str, value: object) -> str:
    """A valid value as TOML, which spells strings, integers and booleans as JSON does."""
    value = parse(key, value)
    return json.dumps("none" if value is None else value)


def _lines(path: str, content: bytes) -> list[str]:
    try:
        text = decode_text(content)
    except ValueError as error:
        raise ConfigError(f"{path}: {error}.") from None
    return text.removesuffix("\n").split("\n") if text else []


def _entries(line: str) -> dict[str, Any]:
    """The keys and values on one line: none for a comment or the `[odin]` header."""
    # Word processors and input methods bring no-break spaces and full-width letters.
    plain = " ".join(unicodedata.normalize("NFKC", line).split())
    for spelling in (plain, plain.lower()):  # TOML itself refuses True and FALSE.
        try:
            entries = tomllib.loads(spelling)
        except tomllib.TOMLDecodeError:
            continue
        for name, table in entries.items():
            if isinstance(table, dict):
                if name.strip().lower() == "odin":
                    return table
                raise ConfigError(
                    f"unexpected table in {plain!r}. The file is flat: put {', '.join(KEYS)} "
                    "at the top, or under [odin]."
                )
        return entries
    example = 'backend = "jax"'
    if match := _ASSIGNMENT.fullmatch(plain):
        value = match["value"].strip("\"'\u2018\u2019\u201c\u201d,; ")
        example = f"{parse_key(match['key'])} = {_literal(match['key'], value)}"
    raise ConfigError(f"{plain!r} is not valid TOML. Write it like this: {example}")
