"""The format of `odin.toml`: reading it, and changing one key in place.

The file is flat, so it is parsed a line at a time. That gives each error its line, and lets an
edit keep everything else, even in a file that has a mistake in it.
"""

import functools
import json
import re
import unicodedata
from pathlib import Path
from typing import Any

from odin.config.settings import KEYS, ConfigError, parse, parse_key
from odin.utils.files import UNICODE_OR_WESTERN, atomic_write, decode_text

# What a line that is not TOML was meant to say, as in `backend: jax`.
_ATTEMPT = re.compile(r"""(?:odin ?\. ?)?["']? ?(?P<key>\w+) ?["']? ?[=:](?P<value>[^#]*).*""")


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
    key, value = parse_key(key), parse(key, value)
    content = Path(path).read_bytes() if Path(path).exists() else b""
    lines = _lines(path, content)
    edits = [_edited(line, key, value) for line in lines]
    lines = [edit or line for edit, line in zip(edits, lines, strict=True)]
    if not any(edits):
        lines.append(_assignment(key, value))
    ending = "\r\n" if b"\r" in content else "\n"
    with atomic_write(path) as file:
        file.write("".join(line + ending for line in lines).encode())
    return _assignment(key, value)


def _assignment(key: str, value: object) -> str:
    """JSON spells a word, a number and a flag as TOML does. TOML has no null."""
    return f"{key} = {json.dumps('none' if value is None else value)}"


def _edited(line: str, key: str, value: object) -> str | None:
    """`line` with a new value for `key`, or None if it does not set `key`."""
    code = line.partition("#")[0].rstrip()
    before = r"^(?:\W*odin\W*\. ?)?|[{,] ?"
    old_value = "[^,}]*" if "{" in code else ".*"  # an inline table may hold other keys
    pattern = rf"""({before})["']? ?{key} ?["']? ?[=:]{old_value}"""
    edited, count = re.subn(pattern, rf"\1{_assignment(key, value)}", _plain(code).lower())
    return edited + line.removeprefix(code) if count else None


def _lines(path: str, content: bytes) -> list[str]:
    try:
        text = decode_text(content, UNICODE_OR_WESTERN)
    except ValueError as error:
        raise ConfigError(f"{path}: {error}.") from None
    return text.removesuffix("\n").split("\n") if text else []


def _plain(line: str) -> str:
    """Word processors and input methods bring no-break spaces and full-width letters."""
    return " ".join(unicodedata.normalize("NFKC", line).split())


def _entries(line: str) -> dict[str, Any]:
    """The keys and values on one line: none for a comment or the `[odin]` header."""
    import tomllib

    try:
        document = tomllib.loads(_plain(line).lower())  # TOML refuses `True`
    except tomllib.TOMLDecodeError:
        key, value = "backend", "jax"
        if attempt := _ATTEMPT.fullmatch(_plain(line)):
            key = parse_key(attempt["key"])
            value = parse(key, attempt["value"].strip("\"'\u2018\u2019\u201c\u201d,; "))
        raise ConfigError(
            f"{_plain(line)!r} is not valid TOML. Write it like this: {_assignment(key, value)}"
        ) from None
    tables = (v for name, v in document.items() if name.strip() == "odin" and isinstance(v, dict))
    entries = next(tables, document)
    if any(isinstance(value, dict) for value in entries.values()):
        raise ConfigError(
            f"unexpected table in {_plain(line)!r}. The file is flat: put {', '.join(KEYS)} "
            "at the top, or under [odin]."
        )
    return entries
