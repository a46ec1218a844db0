"""The search for each image's smallest breaking budget.

Each stage attacks an image just below the size of its smallest known adversarial example. A success is pruned, and
the stage runs again on that image; a failure passes the image to the next stage. So each stage fails once per image,
as in a run at one budget.
"""

import time
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from l0defense.attacks.distance import L0Distance
from l0defense.evaluation.cascade import UNBROKEN_CODE, Cascade
from l0defense.evaluation.pruning import Pruner
from l0defense.evaluation.results import StageResult
from l0defense.evaluation.stages import StageInput, run_stage, sum_stage_results

FIRST_BUDGET_DIVISOR = 24  # The first budget is this part of the positions. It doubles until the image is broken.


class CurveState(NamedTuple):
    """One entry for each image of a batch."""

    codes: Tensor
    """The stage that found the smallest adversarial example."""
    predictions: Tensor
    crashed: Tensor
    adversarials: Tensor
    budgets: Tensor
    """The budget to try next."""
    candidates: Tensor
    """The candidate with the lowest margin within that budget."""
    margins: Tensor


@dataclass(frozen=True)
class CurveSearch:
    """The threat of ``cascade`` has the largest budget to search.

    Attributes:
        proved_budgets: For each image, a budget up to which it needs no attack.
    """

    cascade: Cascade
    proved_budgets: Tensor

    def run(self, predictions: Tensor) -> tuple[CurveState, list[StageResult]]:
        """``predictions`` are the clean ones."""
        cascade, max_budget = self.cascade, int(self.cascade.threat.budget)
        images = cascade.batch.images
        position_count = L0Distance(cascade.threat.norm).view_as_grid(images).shape[2:].numel()
        budgets = (2 * self.proved_budgets).clamp(min=position_count // FIRST_BUDGET_DIVISOR + 1).clamp(max=max_budget)
        first = cascade.create_state(predictions, self.proved_budgets >= max_budget)
        budgets[first.codes != UNBROKEN_CODE] = 0
        state = CurveState(
            first.codes, first.predictions, first.crashed, images.clone(), budgets, first.candidates, first.margins
        )
        return state, cascade.run_resumably(state, self._descend, "curve", self.proved_budgets)

    def _descend(self, index: int, state: CurveState) -> StageResult:
        cascade, start_time = self.cascade, time.perf_counter()
        stage, threat, images = cascade.stages[index], cascade.threat, cascade.batch.images
        pruner = Pruner(cascade.model, L0Distance(threat.norm), len(images))
        results, rows = [stage.create_empty_result()], (state.budgets > self.proved_budgets).nonzero()[:, 0]
        attacked_count = len(rows)
        while len(rows):
            task = StageInput(
                images[rows], cascade.criterion[rows], state.candidates[rows], state.margins[rows], state.budgets[rows]
            )
            output, result = run_stage(stage, cascade.model, threat, task)
            results.append(result)
            improved = output.margins < state.margins[rows]
            state.candidates[rows[improved]] = output.candidates[improved]
            state.margins[rows[improved]], state.crashed[rows[output.crashed]] = output.margins[improved], True
            broken, failed = rows[output.broken], rows[~output.broken & ~output.crashed]
            pruned = pruner.prune(
                images[broken],
                output.candidates[output.broken],
                output.predictions[output.broken],
                cascade.criterion[broken],
            )
            state.codes[broken], state.predictions[broken] = index, pruned.predictions
            state.adversarials[broken], state.candidates[broken] = pruned.adversarials, pruned.starting_points
            state.budgets[broken] = threat.measure(images[broken], pruned.starting_points)
            state.margins[broken] = pruned.margins
            raised = failed[(state.codes[failed] == UNBROKEN_CODE) & (state.budgets[failed] < threat.budget)]
            state.budgets[raised] = (2 * state.budgets[raised]).clamp(max=threat.budget)
            rows = torch.cat([broken[state.budgets[broken] > self.proved_budgets[broken]], raised])
        total = sum_stage_results(results)
        total.stopped, total.attacked, total.broken = (
            min(total.stopped, attacked_count),
            attacked_count,
            int((state.codes == index).sum()),
        )
        total.queries, total.seconds = total.queries + pruner.query_count, time.perf_counter() - start_time
        return total
