"""Measuring robustness: upper bounds from attacks, and lower bounds from certificates."""

from l0defense.evaluation.certification import certify
from l0defense.evaluation.evaluation import evaluate
from l0defense.evaluation.report import Report
from l0defense.evaluation.serialization import load_results, save_results

__all__ = ["Report", "certify", "evaluate", "load_results", "save_results"]
