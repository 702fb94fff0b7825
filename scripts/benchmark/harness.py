"""Measuring time and memory, and printing rows."""

import ctypes
import gc
import math
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

HEADER = (
    "| Job | Time | MB | Error | Peer | Its time | Its MB | Its error | Ratio |\n"
    "| --- | --: | --: | --: | --- | --: | --: | --: | --: |"
)
UNITS = (1, "s"), (1e-3, "ms"), (1e-6, "µs")
PACKAGES = (
    "torch",
    "numpy",
    "numba",
    "scikit-learn",
    "sysidentpy",
    "gpytorch",
    "jax-sysid",
    "jax",
    "sippy_unipi",
    "nfoursid",
)


class Timing(NamedTuple):
    """The median time, the peak memory, the error of the result, and the result."""

    seconds: float
    megabytes: float = math.nan
    error: float = math.nan
    result: Any = None

    def cells(self) -> list[str]:
        unit, name = next(pair for pair in UNITS if self.seconds >= pair[0] or pair == UNITS[-1])
        known = f"{self.megabytes:.0f}", f"{self.error:.2g}".replace("inf", "diverges")
        return [f"{digits(self.seconds / unit)} {name}", *(c.replace("nan", "") for c in known)]


class Peer(NamedTuple):
    """Another tool. `prepare` does its untimed set-up, and returns the call to time."""

    name: str
    module: str
    prepare: Callable[[], Callable[[], Any]]


class Bench:
    """The settings of a run, and the ways to measure under them."""

    def __init__(self, quick: bool, device: str, data: Path | None) -> None:
        self.quick, self.device, self.data = quick, torch.zeros(1, device=device).device, data

    def sizes(self, *sizes: Any) -> Sequence[Any]:
        """All of them, or in a quick run the first."""
        return sizes[:1] if self.quick else sizes

    def time(self, call: Callable[[], Any], error: Callable[[Any], float] | None = None) -> Timing:
        """Time a warm call. Its memory is the peak growth of the process during the first one."""
        gc.collect()
        time.sleep(0.1)  # so that the previous library's threads have stopped spinning
        times: list[float] = []
        while not self._enough(times):
            result, modules = None, len(sys.modules)
            base = math.nan if times else self._reset_peak()
            start = time.perf_counter()
            result = call()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            times.append(time.perf_counter() - start)
            if len(times) == 1:
                peak = self._peak() - base
                if len(sys.modules) > modules and times[0] < 7:  # it was not warm yet
                    times.clear()
        with torch.no_grad():
            score = (
                math.nan
                if error is None
                else np.nan_to_num(error(result), nan=np.inf, posinf=np.inf)
            )
        return Timing(statistics.median_low(times), peak, score, result)

    def process(self, *command: Any, folder: Path) -> Timing:
        """Time a whole process that runs in `folder`. Its memory is its own peak."""
        times: list[float] = []
        peak = math.nan
        while not self._enough(times):
            with tempfile.TemporaryFile("w+") as log:
                start = time.perf_counter()
                child = subprocess.Popen([*map(str, command)], cwd=folder, stdout=log, stderr=log)
                while child.poll() is None:
                    peak = peak if math.isnan(seen := _status("VmHWM", child.pid)) else seen
                    time.sleep(0.005)
                times.append(time.perf_counter() - start)
                if child.returncode:
                    log.seek(0)
                    raise RuntimeError(f"{command} failed:\n{log.read()}")
        return Timing(statistics.median_low(times), peak)

    def compare(
        self,
        job: str,
        call: Callable[[], Any],
        error: Callable[[Any], float] | None = None,
        peer: Peer | None = None,
    ) -> tuple[Timing, Timing | None]:
        """Time a call and its peer, and print their row."""
        ours = self.time(call, error)
        if peer is None or find_spec(peer.module) is None:
            row(job, ours, f"{peer.name} is not installed" if peer else "")
            return ours, None
        row(job, ours, peer.name, theirs := self.time(peer.prepare(), error))
        return ours, theirs

    def race(
        self, job: str, fit: Callable[..., Any], error: Callable[[Any], float], peer: Peer | None
    ) -> Timing:
        """`compare` a default fit. If it is slower but better, also stop it at the peer's error."""
        ours, theirs = self.compare(job, fit, error, peer)
        if peer and theirs and ours.seconds > theirs.seconds and ours.error < theirs.error:
            for epochs in (1, 2, 4, 8, 16, 32, 64, 128):
                if error(fit(epochs=epochs)) <= theirs.error:
                    early = self.time(partial(fit, epochs=epochs), error)
                    row(f"The same with `epochs={epochs}`", early, peer.name, theirs)
                    break
        return ours

    def _enough(self, times: list[float]) -> bool:
        if self.quick:
            return len(times) >= 1
        return sum(times) > 5.5 or (len(times) >= 3 and sum(times[1:]) > 0.3)

    def _reset_peak(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            return torch.cuda.memory_allocated(self.device) / 1e6
        with suppress(OSError, AttributeError, TypeError):  # only Linux tells
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            return _status("VmRSS")
        return math.nan

    def _peak(self) -> float:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) / 1e6
        return _status("VmHWM")


def _status(field: str, process: int | str = "self") -> float:
    with suppress(OSError):
        if found := re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text()):
            return int(found[1]) * 1024 / 1e6
    return math.nan


def digits(value: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{float(f'{value:.3g}'):,g}"


def row(job: str, ours: Timing, peer: str = "", theirs: Timing | None = None) -> None:
    """Print one line of the table."""
    cells = [job, *ours.cells(), peer]
    if theirs is not None:
        ratio = theirs.seconds / ours.seconds
        cells += [*theirs.cells(), f"{digits(ratio)}×" if ratio >= 1 else f"**{ratio:.2g}×**"]
    print(f"| {' | '.join(cells).rstrip(' |')} |", flush=True)


def note(text: str) -> None:
    """Print a figure that follows from the rows above, or the reason that there are none."""
    print(f"| *{text}* |", flush=True)


def growth(timings: Sequence[Timing]) -> None:
    """Note the cost of the last tenfold step in size."""
    if len(timings) > 1:
        ratio = timings[-1].seconds / timings[-2].seconds
        note(f"Ten times the samples: {ratio:.1f} times the time")


def machine(device: torch.device) -> str:
    """The hardware and the versions."""
    name, versions = platform.processor() or platform.machine(), []
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    gpu = f", {torch.cuda.get_device_name(device)}" if device.type == "cuda" else ""
    python = f"Python {platform.python_version()}"
    return f"{name}, {os.cpu_count()} cores{gpu}; {python}, {', '.join(versions)}."
