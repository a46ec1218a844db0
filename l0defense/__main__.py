"""``python -m l0defense``, which is also what ``torchrun -m l0defense`` runs."""

from l0defense.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
