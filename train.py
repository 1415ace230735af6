"""Train and compare agents: `python train.py ARGS` is `sbq train ARGS`."""

import sys

from sbq_torch.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
