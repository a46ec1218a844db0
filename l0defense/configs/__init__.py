"""The built-in configs, installed as ``l0defense.configs``."""
