"""The same as ``l0defense evaluate``."""

import sys

from l0defense.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["evaluate", *sys.argv[1:]]))
