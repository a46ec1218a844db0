"""The same as ``l0defense train``."""

import sys

from l0defense.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
