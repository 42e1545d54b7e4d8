"""The figures of each epoch."""

import io
import math
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

from odin.utils.files import Format, atomic_write


class History(dict[str, list[float]]):
    """One value per finished epoch for "loss" and each metric, and for "val_loss" and so on."""

    def __missing__(self, name: str) -> list[float]:
        raise KeyError(f"the history has no {name!r}; it has {', '.join(map(repr, self))}")

    def _extend(self, later: Mapping[str, list[float]]) -> None:
        """Append epochs. A figure that some of them lack, as after a changed resume, is NaN."""
        before, added = len(self.get("loss", ())), len(later.get("loss", ()))
        for name in {**self, **later}:
            values = self.setdefault(name, [])
            values += [math.nan] * (before - len(values)) + later.get(name, [math.nan] * added)

    def _amend(self, logs: Mapping[str, Any]) -> None:
        """Take the numbers in `logs`, which a callback may have set, as the last epoch's."""
        for name, value in logs.items():
            scalar = getattr(value, "shape", None) == () and hasattr(value, "item")
            if isinstance(value.item() if scalar else value, numbers.Real):
                self.setdefault(name, [math.nan] * len(self["loss"]))[-1] = float(value)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Return a Matplotlib figure with one panel per name, and save it if `path` is given."""
        try:
            from matplotlib.figure import Figure
            from matplotlib.ticker import MaxNLocator
        except ImportError as error:
            raise ImportError("plotting needs Matplotlib: pip install 'odin-nn[plot]'") from error
        if not self.get("loss"):
            raise ValueError("there is nothing to plot: no epoch has finished")
        names = list(dict.fromkeys(name.removeprefix("val_") for name in self))
        figure = Figure(figsize=(5 * len(names), 3.6), layout="constrained")
        for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
            for key, label in ((name, "training"), (f"val_{name}", "validation")):
                if key in self:
                    axes.plot(range(1, len(self[key]) + 1), self[key], marker=".", label=label)
            axes.set_xlabel("epoch")
            axes.set_ylabel(name, parse_math=False, usetex=False)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.grid(alpha=0.3)
            axes.legend()
        if path is not None:
            _save(figure, os.fspath(path))
        return figure


def _save(figure: Any, path: str) -> None:
    """Write `figure` as the type of image that `path` ends in."""
    extension = os.path.splitext(path)[1].removeprefix(".")
    if not extension:
        extension = figure.canvas.get_default_filetype()
        path = f"{path.rstrip('.')}.{extension}"
    image = io.BytesIO()
    figure.savefig(image, format=extension, dpi=120)
    # The first three bytes tell Matplotlib's types apart.
    same_type = Format(f"an image of type {extension.upper()}", re.escape(image.getvalue()[:3]))
    with atomic_write(path, same_type) as file:
        file.write(image.getvalue())
