"""The commands and their flags. Nothing heavy is imported here, so that `--help` is instant."""

import csv
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from torchsysid import __version__

Flags = dict[str, dict[str, Any]]

FORMATS = "text, which may be compressed, Excel, Parquet, .mat or .npz"
JOINED = "one that lacks a channel is joined on time with the next"


def flag(name: str) -> str:
    """`--time-limit` for `time_limit`."""
    return "--" + name.replace("_", "-")


def items(text: str) -> list[str]:
    """A list separated by commas. An item that holds a comma goes in double quotes."""
    return next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True))


def as_list(values: Sequence[Any]) -> str:
    """The text that `items` reads as these values."""
    return ",".join('"' + str(value).replace('"', '""') + '"' for value in values)


def columns(text: str) -> list[str]:
    """Names or positions; `4..6` is `4,5,6`."""
    found = []
    for item in items(text):
        span = re.fullmatch(r"(\d{1,4})\.\.(\d{1,4})", item)
        found += (span and [str(i) for i in range(int(span[1]), int(span[2]) + 1)]) or [item]
    return found


def samples(text: str) -> int | list[int]:
    """One count for all inputs, or one for each."""
    counts = [int(item) for item in items(text)]
    return counts[0] if len(counts) == 1 else counts


def share(text: str) -> float:
    """A number strictly between 0 and 1."""
    if not 0 < float(text) < 1:
        raise ArgumentTypeError(f"expected a share between 0 and 1, got {text}")
    return float(text)


def lags(text: str) -> dict[str, Any]:
    """The arguments of `Lags`, in YAML."""
    import yaml

    try:
        given = yaml.safe_load(text)
    except yaml.YAMLError:
        given = None
    if not given or not isinstance(given, dict) or not given.keys() <= {"y", "u"}:
        raise ArgumentTypeError(f"expected lags like '{{y: 2, u: [0, 1]}}', got {text!r}")
    return given


def _one(kind: Any, metavar: str, text: str) -> dict[str, Any]:
    return {"type": kind, "metavar": metavar, "help": text}


def _many(kind: Any, metavar: str, text: str) -> dict[str, Any]:
    return _one(kind, metavar, text) | {"action": "extend"}


def _switch(text: str) -> dict[str, Any]:
    return {"action": "store_true", "help": text}


CHANNELS: Flags = {
    "inputs": _many(columns, "COLUMNS", "names or 0-based positions: valve,pump or 1..3"),
    "outputs": _many(columns, "COLUMNS", "likewise; put a name with a comma in double quotes"),
}
READING: Flags = {  # the options of `read`
    "time": _many(
        columns,
        "COLUMN",
        "the time column, or date,clock, which sets the sample time; False ignores all stamps",
    ),
    "dt": _one(float, "DT", "the sample time; with --time, uneven stamps are resampled to it"),
    "hold": _many(columns, "COLUMNS", "channels that are logged only on change; False holds none"),
    "decimal": _one(str, "MARK", "the decimal mark, . or ,"),
    "missing": _one(str, "MARKS", "further marks for missing data, such as Bad,-9999")
    | {"action": "append"},  # split later, when the file's decimal mark is known
    "header_row": _one(int, "ROW", "the row of names, counting from 1, or 0 for none"),
    "empty_rows": {"choices": ("skip", "missing"), "help": "what rows of empty cells are"},
    "sheet": _one(str, "SHEET", "a workbook's sheet, by name or 0-based position"),
    "encoding": _one(str, "NAME", "of a text file, such as cp1252 (default: UTF-8)"),
    "time_unit": _one(str, "UNIT", "of numeric time: ns, us, ms, s, min, h or d"),
    "time_format": _one(str, "FORMAT", "of dates, such as %%d/%%m/%%Y"),
    "timezone": _one(str, "ZONE", "of local dates, such as Europe/Paris"),
}
ABOUT_TIME = ("time", "time_unit", "time_format", "timezone")
TESTING: Flags = {
    "test": _many(Path, "FILE", "files to judge the model on") | {"nargs": "+"},
    "test_inputs": _many(columns, "COLUMNS", "if they differ from --inputs"),
    "test_outputs": _many(columns, "COLUMNS", "if they differ from --outputs"),
    "test_share": _one(share, "SHARE", "otherwise, of each file to hold out (default: 0.25)"),
}
SCREENING: Flags = {
    "despike": {
        "action": BooleanOptionalAction,
        "help": "whether sensor spikes and marks such as -9999 count as missing",
    }
}
SEARCH: Flags = {  # the options of `identify`
    "seed": _one(int, "N", "the same data and seed give the same model (default: 0)"),
    "effort": _one(float, "FACTOR", "on the amount of work (default: 1)"),
    "time_limit": _one(float, "SECONDS", "for the search; Ctrl-C ends it too"),
    "max_warmup": _one(int, "N", "the most samples that the model may need to start"),
    "family": _many(
        items,
        "NAMES",
        "some of linear, polynomial, gaussian, additive, hammerstein, iv4, rbfn, statespace",
    ),
    "lags": _one(lags, "LAGS", "the regressors, such as '{y: 2, u: [0, 1]}'"),
    "order": _one(int, "N", "the number of states, or of lags of each output"),
    "delay": _one(samples, "N[,N...]", "the dead time in samples, of all inputs or of each"),
    "feedthrough": {"action": BooleanOptionalAction, "help": "whether y[k] may depend on u[k]"},
    "n_centers": _one(int, "N", "of an RBFN or a state-space model"),
    "projection": _one(int, "N", "the number of directions in which those are nonlinear"),
    "degree": _one(int, "N", "of a polynomial"),
    "tail": _one(int, "N", "the degree of a state-space model's polynomial tail; 0 for none"),
    "noise": _one(int, "N", "the order of the disturbance model; 0 for none"),
    "prior": _one(float, "STRENGTH", "of the pull towards a smooth model"),
    **SCREENING,
}
_DEVICE: Flags = {"device": _one(str, "DEVICE", "where the model runs, such as cuda")}
_WARMUP: Flags = {"warmup": _one(int, "N", "measured samples that start a run (default: 50)")}
_INHERIT: Flags = {"no_inherit": _switch("do not read it the way that the training file was read")}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"torchsysid: error: {message}. See {self.prog} --help.\n")

    def add(self, title: str, flags: Flags) -> None:
        """Add a group of flags."""
        group = self.add_argument_group(title)
        for name, settings in flags.items():
            group.add_argument(flag(name), **settings)

    def add_out(self, metavar: str, text: str, required: bool = False, **others: Any) -> None:
        """Add the flags of the command's results."""
        out = _one(Path, metavar, text) | {"required": required}
        self.add("results", {"out": out, "overwrite": _switch("replace earlier results")} | others)


def parse(argv: Sequence[str] | None) -> Namespace:
    """A flag that was left out is `None`. Bad usage exits with status 2."""
    parser = _Parser(prog="torchsysid", description="Identify a dynamic model from recordings.")
    parser.add_argument("--version", action="version", version=f"torchsysid {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, takes_model: bool = True) -> _Parser:
        sub = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        if takes_model:
            sub.add_argument("model", **_one(Path, "MODEL", "a model file, or a run's folder"))
        return sub

    sub = command("inspect", "describe a data file's channels and stamps, and plot them", False)
    sub.add_argument("files", nargs="+", **_one(Path, "FILE", FORMATS))
    shown = _many(items, "NAMES", "the columns or tags to show (default: all)")
    plot = _one(Path, "FILE", "draw the signals, as .png, .svg or .pdf")
    sub.add("results", {"channels": shown, "plot": plot, "overwrite": _switch("replace the plot")})
    sub.add("reading", {name: READING[name] for name in READING if name not in ("dt", "hold")})

    sub = command("identify", "choose and fit a model, and report on held-out data", False)
    sub.add_argument("files", nargs="*", **_one(Path, "FILE", f"{FORMATS}; {JOINED}"))
    sub.add_argument("--config", **_one(Path, "FILE", "a run's config.yaml; flags overrule it"))
    sub.add("channels", CHANNELS)
    sub.add_out("DIR", "the run's folder (default: a new one in runs/)")
    sub.add("test data", TESTING)
    sub.add("search", SEARCH | _DEVICE)
    sub.add("reading", READING)

    sub = command("simulate", "run a model on a file's inputs, and write its outputs as CSV")
    starting = "its outputs, if it has them, start the run; several are joined on time"
    sub.add_argument("files", nargs="+", **_one(Path, "FILE", starting))
    sub.add("channels (default: the model's)", CHANNELS)
    band = _one(share, "LEVEL", "add the bounds of a prediction band, such as 0.9")
    sub.add_out("FILE", "the CSV file (default: standard output)", band=band)
    steps = _one(int, "N", "for a model without inputs, the samples to forecast after the file")
    sub.add("run", _WARMUP | {"steps": steps} | SCREENING | _DEVICE)
    sub.add("reading (default: as the training file)", READING | _INHERIT)

    sub = command("validate", "score a model on other recordings, and give a verdict")
    sub.add_argument("files", nargs="+", **_one(Path, "FILE", "data that the model has not seen"))
    sub.add("channels (default: the model's)", CHANNELS)
    sub.add_out("PATH", "a folder for report.html and report.json, or one .html or .json file")
    sub.add("run", _WARMUP | SCREENING | _DEVICE)
    sub.add("reading (default: as the training file)", READING | _INHERIT)

    sub = command("compare", "score several models on the same recordings", False)
    last = "model files or runs' folders, and last the data file unless --test is given"
    sub.add_argument("paths", nargs="+", **_one(Path, "MODEL", last))
    sub.add("test data", {"test": TESTING["test"] | {"help": "files to judge the models on"}})
    sub.add("channels (default: the first model's)", CHANNELS)
    sub.add_out("PATH", "a folder for comparison.html and .json, or one .html or .json file")
    sub.add("run", _WARMUP | SCREENING | _DEVICE)
    sub.add("reading (default: as the first model's training file)", READING | _INHERIT)

    sub = command("update", "learn from new recordings, without the old ones, and save a new model")
    sub.add_argument("files", nargs="+", **_one(Path, "FILE", "data of the plant as it is now"))
    sub.add("channels (default: the model's)", CHANNELS)
    sub.add_out("PATH", "the new model's file, or a folder for model.pt", required=True)
    sub.add("screening", SCREENING)
    sub.add("reading (default: as the training file)", READING | _INHERIT)

    sub = command("info", "describe a model, and the candidates that were tried")
    sub.add_argument("--all", **_switch("list every candidate, not only the best ten"))

    sub = command("export", "write a model as C or ONNX")
    sub.add_out(
        "DIR",
        "the folder for NAME.h and NAME.c, or NAME.onnx",
        required=True,
        format={"choices": ("c", "onnx"), "required": True},
        name=_one(str, "NAME", "of the files and C symbols (default: model)")
        | {"default": "model"},
        dtype={"choices": ("float64", "float32"), "default": "float64"},
        estimator=_switch("export the state estimator, with its update and its step"),
        time_constant=_one(float, "TIME", "with which that follows a load, in the unit of dt"),
    )

    sub = command("demo", "identify the example plants of the two papers", False)
    sub.add_out("DIR", "the demo's folder (default: a new one in runs/)")
    sub.add("search", {name: SEARCH[name] for name in ("seed", "effort", "time_limit")})

    arguments = parser.parse_args(_attach_negatives(sys.argv[1:] if argv is None else argv))
    if arguments.command == "compare" and len(arguments.paths) < (2 if arguments.test else 3):
        commands.choices["compare"].error("expected at least two models, and a data file")
    for option in ("time", "hold"):
        if [name.lower() for name in vars(arguments).get(option) or []] == ["false"]:
            setattr(arguments, option, False)
    return arguments


def _attach_negatives(words: Sequence[str]) -> list[str]:
    """Write `--missing -999,9` as `--missing=-999,9`, which argparse does not take for a flag."""
    attached: list[str] = []
    for word in words:
        if attached and re.fullmatch(r"--[a-z-]+", attached[-1]) and re.match(r"-\.?\d", word):
            attached[-1] += f"={word}"
        else:
            attached.append(word)
    return attached


def given(arguments: Namespace, names: Flags) -> dict[str, Any]:
    """Those of the flags that have a value."""
    return {name: value for name in names if (value := vars(arguments).get(name)) is not None}
