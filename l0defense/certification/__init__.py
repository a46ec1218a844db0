"""Defences that prove a lower bound on their own robustness."""

from l0defense.certification.double_masking import DoubleMasking
from l0defense.certification.interval import IntervalCertified
from l0defense.certification.partition_vote import PartitionVote
from l0defense.certification.templates import TemplateClassifier

__all__ = ["DoubleMasking", "IntervalCertified", "PartitionVote", "TemplateClassifier"]
