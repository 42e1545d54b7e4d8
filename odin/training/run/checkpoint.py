"""The checkpoint file: all that a run needs to go on, replaced as a whole."""

import contextlib
import dataclasses
import os
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from odin.utils import tensorfile
from odin.utils.tensorfile import FormatError

KIND, VERSION = "checkpoint", 1
FILE_NAME, LOCK_NAME = "checkpoint.safetensors", ".checkpoint.lock"


@dataclasses.dataclass
class Snapshot:
    """The content of a checkpoint. docs/training.md describes each field."""

    layers: dict[str, str]
    optimizer: str
    key: list[int]
    epoch: int
    step: int
    batch: int
    plan: dict[str, Any]
    sums: dict[str, float]
    weight: float
    history: dict[str, list[float]]
    callbacks: dict[str, dict[str, Any]]
    arrays: dict[str, np.ndarray]

    def section(self, prefix: str) -> dict[str, np.ndarray]:
        """The arrays under `prefix/`, by the rest of their names."""
        start = f"{prefix}/"
        return {k.removeprefix(start): v for k, v in self.arrays.items() if k.startswith(start)}


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The inverse of `Snapshot.section`."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


@contextlib.contextmanager
def claim(folder: str | os.PathLike[str], writing: bool) -> Iterator[Path]:
    """Make `folder`, and give the checkpoint's path. A run that is `writing` has it to itself.

    The lock is the operating system's, so it ends with its process, however that dies.
    """
    import filelock

    folder = Path(folder).expanduser()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"checkpoint must be a folder, but {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        if writing:
            if not os.access(folder, os.W_OK):
                raise PermissionError(f"cannot write checkpoints in {folder}: permission denied")
            try:
                held.enter_context(filelock.FileLock(folder / LOCK_NAME, timeout=0))
            except filelock.Timeout:
                raise RuntimeError(
                    f"another run is using the checkpoint folder {folder}. Wait for it to end, or "
                    "give each run a folder of its own."
                ) from None
            for leftover in folder.glob(f".{FILE_NAME}.*.tmp"):  # from a save that was killed
                leftover.unlink(missing_ok=True)
        yield folder / FILE_NAME


def write(path: Path, snapshot: Snapshot) -> None:
    """Replace the checkpoint. If that fails, the earlier one is still there."""
    document = {name: value for name, value in vars(snapshot).items() if name != "arrays"}
    try:
        tensorfile.write(path, KIND, VERSION, document, snapshot.arrays)
    except OSError as error:
        error.add_note(f"The checkpoint {path} was not saved. An earlier one is still usable.")
        raise


def read(path: Path) -> Snapshot | None:
    """The checkpoint, or None if there is none yet. A damaged one raises FormatError."""
    if not path.exists():
        return None
    content, arrays = tensorfile.read(path, KIND, VERSION)
    fields = {field.name: field.type for field in dataclasses.fields(Snapshot)[:-1]}
    for name, kind in fields.items():
        if not _is_a(content.get(name), kind):
            raise FormatError(f"{path} is damaged: {name!r} is {content.get(name)!r:.60}.")
    if {len(values) for values in content["history"].values()} - {content["epoch"]}:
        raise FormatError(f"{path} is damaged: its history does not have one value per epoch.")
    return Snapshot(**{name: content[name] for name in fields}, arrays=arrays)


def _is_a(value: Any, kind: Any) -> bool:
    """Whether a value from JSON has the type `kind`. Integers may not be negative."""
    if (container := typing.get_origin(kind)) is None:
        return kind is Any or (type(value) is kind and (kind is not int or value >= 0))
    if not isinstance(value, container):
        return False
    items = value.values() if container is dict else value
    return all(_is_a(item, typing.get_args(kind)[-1]) for item in items)
