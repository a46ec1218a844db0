"""What a result means, in plain sentences."""

from collections.abc import Iterator

from l0defense.evaluation.results import CRASHED, CurveResult, EvaluationResult, Score, ThreatKey
from l0defense.report.tables import Bracket, format_percent, list_brackets

_CAPABILITIES = {
    "pixel": "change up to {threat}",
    "value": "change up to {threat} in any channels",
    "patch": "paste any {budget} x {budget} patch",
}


def _describe_attacker(threat: ThreatKey | None) -> str:
    if threat is None:
        return "If an attacker may choose any one of these threats for each image"
    capability = _CAPABILITIES.get(threat.norm, "add any perturbation up to {threat}")
    return f"If an attacker may {capability.format(threat=threat, budget=threat.budget)}"


def _format_count(score: Score, result: EvaluationResult) -> str:
    """The count is exact, while the percentage can round past a bound."""
    return (
        f"{format_percent(score.accuracy)} ({round(score.accuracy * len(result.labels)):,} of {len(result.labels):,})"
    )


def _describe_bracket(bracket: Bracket, result: EvaluationResult) -> str:
    threat, lower, upper, success_rate = bracket
    attacker = _describe_attacker(threat)
    proof = "Nothing is proved for this threat."
    if lower is not None:
        proof = f"At least {_format_count(lower, result)} are proved to stay correct."
    if upper is None:
        assert lower is not None
        return f"{attacker}, at least {_format_count(lower, result)} are proved to stay correct. No attack was run."
    if result.targets:
        success = "" if success_rate is None else f" They succeeded on {format_percent(success_rate)} of their images."
        return (
            f"{attacker}, at most {_format_count(upper, result)} stay correct. The attacks were targeted: only a "
            f"chosen wrong class counts, so this upper bound is loose.{success} {proof}"
        )
    if upper.accuracy == 0:
        return f"{attacker}, no image stays correct."
    if lower is not None and lower.accuracy == upper.accuracy:
        return f"{attacker}, exactly {_format_count(upper, result)} stay correct: the proof and the attacks agree."
    return (
        f"{attacker}, at most {_format_count(upper, result)} stay correct. "
        f"That is an upper bound: a stronger attack may break more. {proof}"
    )


def _describe_curve(curve: CurveResult, is_targeted: bool) -> str:
    if curve.median_budget == 0:
        return "At least half of the images are misclassified before any pixel changes."
    outcome = "misclassified from the start or sent to their target" if is_targeted else "misclassified"
    if curve.median_budget is None:
        limit = ThreatKey(curve.norm, curve.max_budget)
        return f"Attacks with up to {limit}, the limit of the search, leave fewer than half of the images {outcome}."
    median = ThreatKey(curve.norm, curve.median_budget)
    return f"With {median} changed, at least half of the images are {outcome}. A stronger attack may need fewer."


def _iterate_fixed_attack_sentences(result: EvaluationResult) -> Iterator[str]:
    for run in {run.threat.norm: run for run in result.unaware}.values():
        yield (
            f"After an attack that ignores any defence ({run.attack}, {run.threat}), "
            f"{_format_count(run.corrected, result)} are correct."
        )
    for run in result.patches:
        yield f"Under the fixed patch {run.attack}, {_format_count(run.corrected, result)} are correct."
    yield "No attacker who adapts to the model was run, and nothing is proved, so this does not show robustness."


def list_verdict_sentences(result: EvaluationResult) -> list[str]:
    """The clean accuracy, then the bounds at the largest budget of each norm."""
    sentences = [
        f"Without an attack, the model classifies {_format_count(result.clean, result)} of the images correctly."
    ]
    largest = {bracket.threat and bracket.threat.norm: bracket for bracket in list_brackets(result)}
    sentences += [_describe_bracket(bracket, result) for bracket in largest.values()]
    if any(CRASHED in run.outcomes for run in result.adaptive):
        sentences.append("An attack crashed, and its images count as broken, so the true figure may be higher.")
    if result.curve:
        sentences.append(_describe_curve(result.curve, bool(result.targets)))
    elif not largest:
        sentences += _iterate_fixed_attack_sentences(result)
    return sentences
