"""What the studies that run in stages share: the command line, and results that are kept on disk."""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed


def run_stages(description, stages, out):
    """Call each stage that is named with the folder for its files, and the number of processes."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="+", choices=stages)
    parser.add_argument("--out", type=Path, default=Path(out))
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    for stage in arguments.stages:
        started = time.perf_counter()
        stages[stage](arguments.out, arguments.jobs)
        print(f"{stage}: {time.perf_counter() - started:.0f} s", flush=True)


def remembered(path, work, arguments):
    if not path.exists():
        torch.set_num_threads(1)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(work(*arguments)))
    return json.loads(path.read_text())


def results(folder, jobs, work, cases):
    """`work(*case)` for each case, by case."""
    paths = [folder / f"{'-'.join(map(str, case))}.json" for case in cases]
    found = Parallel(jobs)(delayed(remembered)(path, work, case) for path, case in zip(paths, cases, strict=True))
    return dict(zip(cases, found, strict=True))


def spread(values):
    digits = int(np.abs(values).max() < 30) + int(np.abs(values).max() < 3)
    return "{:,.{d}f} ({:,.{d}f} to {:,.{d}f})".format(np.median(values), min(values), max(values), d=digits)
