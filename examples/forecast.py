"""Forecast a time series with a GRU, and compare that with repeating the last value.

    python examples/forecast.py [CSV_FILE] [--column NAME] [--horizon N] [--plot forecast.png]

The rows of the file are taken as equal steps in time. Without a file it uses the weekly CO2 record
of Mauna Loa that ships with statsmodels.
"""

import argparse
import contextlib
import io
import re
import unicodedata
import warnings

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from odin import backend as K, nnet as N, training as T
from odin.utils.files import read_text

MISSING = r"(?i)|-+|\?|#?n/?a|nan|null|none"
TIME_NAME = r"(?i)date|datum|time|timestamp|year|quarter|month|week|day"
TOTAL = r"(?i)(grand |sub)?(total|sum|summe|gesamt)\b.*"


def number_pattern(decimal):
    """Numbers with this decimal mark, and perhaps the other one between thousands."""
    point, group = map(re.escape, (decimal, ",."[decimal == ","]))
    whole = rf"([1-9]\d{{0,2}}({group}\d{{3}})+|\d+)"
    return rf"[-+]?({whole}({point}\d*)?|{point}\d+)([eE][-+]?\d+)?"


def bare(cells):
    """Cells without the spaces and symbols that people put in numbers."""
    cells = cells.str.replace("[\\s'\u2019$€£%]", "", regex=True)
    return cells.str.replace("\u2212", "-").str.replace(r"^\((.*)\)$", r"-\1", regex=True)


def is_number(cells):
    return bare(cells).str.fullmatch(f"(?:{number_pattern('.')}|{number_pattern(',')})")


def read_cells(path, decimal):
    """Every cell of a CSV file as text, indexed by line number, and the file's separator."""
    text = re.sub(r"\Asep=.\n", "\n", unicodedata.normalize("NFKC", read_text(path)))
    lines = [line for line in re.sub(r'"[^"]*"', "x", text).split("\n") if line.strip()]
    if not lines:
        raise ValueError("the file is empty")
    # A comma comes last, since it may be a decimal mark.
    common = (s for s in "\t;|," if sum(s in line for line in lines) > len(lines) / 2)
    sep = next(common, "\t")
    if sep == "," and all(re.fullmatch(r"\s*[-+]?[\d.]+(,\d+)?\s*", line) for line in lines[1:]):
        named = "," in lines[0] and re.search("[^\\W\\d]", lines[0])
        if decimal is None and not named:
            raise ValueError(
                f"{lines[-1]!r} may be one number with a decimal comma, or two columns. "
                "Say which, with --decimal , or --decimal ."
            )
        sep = "\t" if decimal == "," else sep
    width = 1 + max(line.count(sep) for line in lines)
    options = {"dtype": object, "keep_default_na": False, "skip_blank_lines": False}
    cells = pd.read_csv(io.StringIO(text), sep=sep, names=range(width), **options)
    cells = cells.fillna("").map(str.strip).set_axis(range(1, len(cells) + 1))
    return cells.loc[(cells != "").any(axis=1), (cells != "").any()], sep


def read_table(path, decimal):
    """The rows of data under their header, the numeric columns' names, and the separator."""
    cells, sep = read_cells(path, decimal)
    numbers = cells.apply(is_number)
    words = ~numbers & ~cells.apply(lambda column: column.str.fullmatch(MISSING))
    numeric = cells.columns[numbers.any() & (numbers.sum() >= words.sum())]
    if numeric.empty:
        raise ValueError("no column holds numbers")
    # The data sets in with two lines running that have a date or a number in the first such column.
    digits = cells.apply(lambda column: bare(column).str.match(r"[-+]?[.,]?\d"))
    rows = digits[min([numeric[0], *cells.columns[digits.mean() > 0.5]])]
    start = (rows & rows.shift(-1, fill_value=True)).idxmax()
    above = cells[words.any(axis=1) & (cells.index < start)]
    filled = (above != "").sum(axis=1)
    names = above.loc[filled[::-1].idxmax()] if len(above) else pd.Series("", cells.columns)
    repeated = (cells == names).all(axis=1)
    if sep == "," and len(above) and names.iloc[-1] == "" and numbers.iloc[:, -1].any():
        raise ValueError(
            f"line {numbers.iloc[:, -1].idxmax()} has more cells than the header. If its commas "
            "are decimal marks, save the file with semicolons between the columns."
        )
    names = [name or f"column {i + 1}" for i, name in names.items()]
    names = [f"{n} ({i + 1})" if names.count(n) > 1 else n for i, n in enumerate(names)]
    table = cells[~repeated].loc[start : (rows | numbers[numeric].any(axis=1))[::-1].idxmax()]
    totals = table.apply(lambda column: column.str.fullmatch(TOTAL)).any(axis=1)
    table = table[~totals].set_axis(names, axis=1)
    return table, [names[cells.columns.get_loc(i)] for i in numeric], sep


def to_numbers(cells, decimal, sep):
    """A column's numbers, with NaN for gaps. If the decimal mark is in doubt, it raises."""
    given = bare(cells[~cells.str.fullmatch(MISSING)])
    fits = {mark: given.str.fullmatch(number_pattern(mark)) for mark in decimal or ".,"}
    marks = [mark for mark in fits if fits[mark].all()]
    if not marks:
        line = max(fits.values(), key=sum).idxmin()
        raise ValueError(
            f"line {line}: {cells[line]!r} is not a number like the rest of its column"
        )
    doubtful = given[given.str.contains("," if sep == "," else "[.,]")]
    if len(marks) == 2 and len(doubtful):
        raise ValueError(
            f"line {doubtful.index[0]}: {doubtful.iloc[0]!r} is ambiguous, since its mark may be a "
            "decimal mark or stand between thousands. Give --decimal . or --decimal ,"
        )
    plain = given.str.replace(",."[marks[0] == ","], "").str.replace(",", ".")
    return plain.astype(float).reindex(cells.index)


def readings_as_time(cells):
    """Each way to read a whole column as times: as a count, or with the month or the day first."""
    if cells.str.fullmatch(r"\d+(\.\d+)?").all():
        return [cells.astype(float)]
    readings = []
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about guessed formats
        for options in ({}, {"dayfirst": True}, {"format": "mixed"}):
            with contextlib.suppress(ValueError):
                readings.append(pd.to_datetime(cells, utc=True, **options))
    return readings if (cells != "").all() else []


def in_time_order(series, times):
    """`series`, oldest first. Only the order matters, so a date may stay ambiguous."""
    readings = readings_as_time(times)
    if not readings or any(reading.is_monotonic_increasing for reading in readings):
        return series
    if any(reading.is_monotonic_decreasing for reading in readings):
        return series[::-1]
    raise ValueError(f"the rows are not in the order of {times.name!r}. Sort them, oldest first.")


def read_series(path, column=None, decimal=None):
    """One column of a CSV file as floats, oldest first, labelled by its times if it has any."""
    table, numeric, sep = read_table(path, decimal)
    counters = [name for name in numeric if is_counter(table[name])]
    times = [name for name in table if name not in numeric and readings_as_time(table[name])]
    times += [name for name in numeric if re.fullmatch(TIME_NAME, name) or name in counters]
    choices = [name for name in numeric if name not in times] or list(table.columns[-1:])
    if column is not None:
        choices = [name for name in table if name.casefold() == column.strip().casefold()]
    if len(choices) != 1:
        problem = "there are several series" if column is None else f"no column is named {column!r}"
        raise ValueError(f"{problem}. Choose with --column: {', '.join(map(repr, numeric))}")
    series = to_numbers(table[choices[0]], decimal, sep)
    if time := next((name for name in times if name != series.name), None):
        series = in_time_order(series.set_axis(table[time]), table[time])
    return series


def is_counter(cells):
    return cells.str.fullmatch(r"\d+").all() and (cells.astype(float).diff()[1:].abs() == 1).all()


def co2_series():
    from statsmodels.datasets import co2

    series = co2.load_pandas().data["co2"].rename("CO2 at Mauna Loa (ppm)")
    return series.set_axis(series.index.strftime("%Y-%m-%d"))


def fit_forecaster(values, length, horizon, epochs):
    """Train on `values`. Returns a function from (n, length) pasts to (n, horizon) futures."""
    past, future = T.windows(values, length, horizon)
    # The model sees changes from the last value, so a trend never takes it to unseen levels.
    scale = np.abs(future - past[:, -1:]).mean() or 1.0

    def changes(of, past):
        return (of - past[:, -1:]) / scale

    model = N.Sequence([N.GRU(32, return_sequences=False), N.Dense(horizon, W_init=0)])
    trainer = T.Trainer(model, N.losses.absolute_error, T.Adam(1e-2, clip_norm=1))
    x, y, split = changes(past, past)[..., None], changes(future, past), int(len(past) * 0.85)
    trainer.fit(
        x[:split],
        y[:split],
        epochs=epochs,
        validation=(x[split:], y[split:]),
        callbacks=[T.EarlyStopping(patience=8)],
    )
    return lambda past: past[:, -1:] + scale * trainer.predict(changes(past, past)[..., None])


def plot(path, series, split, forecasts, ahead):
    """The held-out part, with forecasts that follow each other, and the one beyond its end."""
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    axes, values, horizon = figure.subplots(), series.to_numpy(), len(ahead)
    shown = np.arange(max(split - 2 * horizon, 0), len(values))
    axes.plot(shown, values[shown], color="black", linewidth=1, label="actual")
    starts = np.arange(split, split + len(forecasts), horizon)
    steps = starts + np.arange(-1, horizon)[:, None]
    last = np.broadcast_to(values[starts - 1], steps.shape)
    axes.plot(steps, last, ":", color="grey")[0].set_label("last value repeated")
    ours = np.vstack([last[:1], forecasts[::horizon].T])
    axes.plot(steps, ours, color="C0")[0].set_label("forecast")
    beyond = len(values) + np.arange(-1, horizon)
    axes.plot(beyond, [values[-1], *ahead], color="C3", label="forecast beyond the data")
    ticks = shown[:: max(len(shown) // 6, 1)]
    axes.set_xticks(ticks, list(map(str, series.index[ticks])), parse_math=False)
    axes.set_title(f"{series.name}: held-out data, {horizon} steps ahead", parse_math=False)
    axes.legend()
    figure.savefig(path, dpi=120)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("csv", nargs="?", help="a CSV file (default: CO2 at Mauna Loa)")
    parser.add_argument("--column", help="the column to forecast, if there are several")
    parser.add_argument("--decimal", choices=[".", ","], help="the decimal mark, if it is in doubt")
    parser.add_argument("--length", type=int, help="steps to look back (default: up to 52)")
    parser.add_argument("--horizon", type=int, help="steps to forecast (default: up to 26)")
    parser.add_argument("--epochs", type=int, default=40, help="at most (default: 40)")
    parser.add_argument("--plot", default="forecast.png", help="(default: forecast.png)")
    options = parser.parse_args(arguments)
    for name in ("length", "horizon", "epochs"):
        if (value := getattr(options, name)) is not None and value < 1:
            parser.error(f"--{name} must be 1 or more, got {value}")

    try:
        path = options.csv
        series = read_series(path, options.column, options.decimal) if path else co2_series()
    except OSError as error:
        parser.exit(1, f"error: cannot read {path}: {error.strerror}\n")
    except ValueError as error:
        parser.exit(1, f"error: {path}: {str(error).removeprefix(f'{path}: ')}\n")
    gaps, series = series.isna().sum(), series.ffill(limit_area="inside").dropna()
    values, split = series.to_numpy(), int(len(series) * 0.8)
    length = options.length or int(np.clip(len(values) // 8, 2, 52))
    horizon = options.horizon or int(np.clip(len(values) // 25, 1, 26))
    if split < length + horizon + 10 or len(values) - split < horizon:
        parser.exit(
            1,
            f"error: {len(values)} values are too few to look back {length} and forecast "
            f"{horizon}. Give a longer series, or a smaller --length and --horizon.\n",
        )
    note = f"; {gaps} missing, where the value before stands in" if gaps else ""
    print(f"{series.name}: {len(values)} values, from {values[0]:g} to {values[-1]:g}{note}")

    K.set_seed(0)
    forecast = fit_forecaster(values[:split], length, horizon, options.epochs)
    past, future = T.windows(values[split - length :], length, horizon)
    forecasts, (ahead,) = forecast(past), forecast(values[None, -length:])
    error, baseline = (np.abs(guess - future).mean() for guess in (forecasts, past[:, -1:]))
    print(f"mean absolute error on the last {len(values) - split} values, up to {horizon} ahead:")
    print(f"  forecast             {error:.4g}\n  last value repeated  {baseline:.4g}")
    print("next values:", ", ".join(f"{value:.5g}" for value in ahead))
    plot(options.plot, series, split, forecasts, ahead)
    print(f"plot: {options.plot}")
    return error, baseline


if __name__ == "__main__":
    main()
