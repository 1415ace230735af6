"""The command line of a study that runs in stages."""

import argparse
import time
from pathlib import Path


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
