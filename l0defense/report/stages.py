"""What each attack of a cascade added, as tables."""

from collections.abc import Sequence
from typing import NamedTuple

from l0defense.evaluation.results import BLACK_BOX, SMALLER_BUDGET, EvaluationResult, StageResult
from l0defense.report.tables import Table

_HEADER = ("Attack", "Limit per image", "Images attacked", "Broken", "Model calls")


class StageTables(NamedTuple):
    effective: Table
    """The attacks that broke an image or crashed."""
    ineffective: Table


def _format_stage(stage: StageResult) -> list[str]:
    limit = f"{stage.max_queries:,} {'queries' if stage.gradient_mode == BLACK_BOX else 'steps'}"
    attacked = f"{stage.attacked} ({stage.stopped} stopped early)" if stage.stopped else str(stage.attacked)
    broken = f"{stage.broken}, crashed" if stage.errors else str(stage.broken) if stage.attacked else "not run"
    return [stage.name, limit if stage.max_queries else "-", attacked, broken, f"{stage.queries:,}"]


def _split_stages(stages: Sequence[StageResult], subject: str, note: str = "") -> StageTables:
    effective = [_format_stage(stage) for stage in stages if stage.broken or stage.errors]
    ineffective = [_format_stage(stage) for stage in stages if not (stage.broken or stage.errors)]
    summary = f"{len(ineffective)} of {len(stages)} attacks broke nothing {subject}"
    return StageTables(
        Table(f"Attacks that broke images {subject}", _HEADER, effective, note), Table(summary, _HEADER, ineffective)
    )


def create_stage_tables(result: EvaluationResult) -> list[StageTables]:
    """One pair for each cascade that ran. A budget that was read off the curve has none."""
    tables = [_split_stages(result.curve.stages, "in the search for the smallest budget")] if result.curve else []
    for run in result.adaptive:
        if run.stages:
            count = run.outcomes.count(SMALLER_BUDGET)
            note = f"Broken only at a smaller budget, and counted here too: {count}." if count else ""
            tables.append(_split_stages(run.stages, f"at {run.threat}", note))
    return tables
