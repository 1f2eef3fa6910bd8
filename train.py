"""`python train.py ...` is `headrace train ...`."""

import sys

from headrace.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
