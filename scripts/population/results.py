"""Running `identify` and `validate` on draws, and keeping the results between runs."""

import hashlib
import json
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from draws import Draw
from plants import SMOOTH
from truth import LOST, model_error, one_step_ratio, reference_error

import torchsysid as tsi

# The files whose code decides a result, besides the package's.
SOURCES = ("plants.py", "simulation.py", "draws.py", "truth.py", "results.py")
LOUDER = 1.5  # times the training amplitude, at which the model of a smooth plant is also tested


def folder_of_this_version(root):
    """Named by a digest of the code, so that results are reused until that changes."""
    files = sorted(Path(tsi.__file__).parent.rglob("*.py"))
    files += [Path(__file__).with_name(name) for name in SOURCES]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return root / f"{tsi.__version__}-{digest[:10]}"


def stored(folder, seeds):
    return [json.loads((folder / f"{seed}.json").read_text()) for seed in seeds]


def complete(folder, seeds, workers, show):
    """Run those of the draws that the folder lacks, each on one core."""
    folder.mkdir(parents=True, exist_ok=True)
    missing = [seed for seed in seeds if not (folder / f"{seed}.json").exists()]
    with ProcessPoolExecutor(workers, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for result in pool.map(run, missing, repeat(folder)):
            show(result)


def run(seed, folder):
    """Leave a draw's result and its model in the folder."""
    draw = Draw(seed)
    result = {
        "seed": seed,
        "plant": draw.kind.__name__,
        "experiment": draw.experiment.name,
        "has_spikes": draw.experiment.faults,
        "test_in_range": draw.test_in_range,
        "samples": sum(int((~np.isnan(r.y)).sum()) for r in (draw.training, draw.testing)),
        "reference": reference_error(draw),
    }
    began = time.process_time()
    try:
        with warnings.catch_warnings(action="ignore"):
            model = tsi.identify(draw.train, progress=False)
            result["seconds"] = time.process_time() - began
            report = tsi.validate(model, draw.test)
        tsi.save(model, folder / f"{seed}.pt")
        if draw.kind in SMOOTH:
            result["louder"] = model_error(draw, model, LOUDER)
        result |= {
            "error": model_error(draw, model),
            "one_step": one_step_ratio(draw, model),
            "model": report.model,
            "grade": report.findings[0].grade,
            "verdict": report.verdict,
            "removed": model.info["spikes"] + len(report.outliers),
            "coverage": float(np.mean(report.coverage)),
        }
    except tsi.SysIdError as error:
        result.setdefault("seconds", time.process_time() - began)
        result |= {"error": LOST, "model": "none", "grade": "bad", "verdict": str(error)}
        result |= {"removed": 0, "coverage": float("nan"), "one_step": float("inf")}
    (folder / f"{seed}.json").write_text(json.dumps(result, indent=1))
    return result
