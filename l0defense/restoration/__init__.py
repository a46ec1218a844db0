"""Restoring image files."""

from l0defense.restoration.run import restore

__all__ = ["restore"]
