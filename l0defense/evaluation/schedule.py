"""Scheduling by yield: the rule that stops a stage on the images where it makes too little progress.

An image's progress is the fraction of its clean margin that an attack has removed. At 1 the image is broken.
"""

import torch
from torch import Tensor

CHECKPOINT_COUNT = 16
MIN_GRADIENT_STEPS, MIN_QUERIES = 20, 150
"""The shortest interval between checkpoints."""
MIN_INFORMATIVE_PROGRESS = 0.01
"""Below this, the margin is taken to be flat, so it cannot predict success."""
MIN_RELATIVE_PROGRESS = 0.8
"""Of a fresh start, relative to the earlier stages. It rises to 1 at the end of the stage."""
SHORT_SEARCH_QUERIES, LONG_SEARCH_QUERIES = 135, 420
"""After ``n`` queries, search rarely removes more than ``min(sqrt(135 / n), 420 / n)`` of the clean margin."""
MIN_STALL_QUERIES, STALL_TOLERANCE = 600, 1e-3
CONTROL_PERIOD, MAX_CONTROL_YIELD = 16, 0.2
LATE_FRACTION = 0.8


class StageMonitor:
    """Records for how many steps a stage attacked each image, and stops none."""

    def __init__(self, images: Tensor, step_count: int) -> None:
        self.step_count = step_count
        self.steps = torch.zeros(len(images), dtype=torch.int64, device=images.device)
        self.stopped = torch.zeros_like(self.steps, dtype=torch.bool)

    def __call__(self, step: int, rows: Tensor, margins: Tensor) -> Tensor | None:
        self.steps.index_fill_(0, rows, step)
        return None

    def count_late(self, broken: Tensor) -> int:
        return int((broken & (self.steps > LATE_FRACTION * self.step_count)).sum())

    def needs_rerun(self, broken: Tensor) -> bool:
        return False


class YieldMonitor(StageMonitor):
    """Applies the rule at evenly spaced checkpoints.

    In a black-box stage, one in ``CONTROL_PERIOD`` of the images that the rule selects continues as a control. If the
    stage breaks many controls, the margins of this model are misleading, and the stopped images need the whole stage.

    Args:
        clean_margins: Of the unchanged images.
        best_margins: The lowest that earlier stages reached; infinite before the first stage.
        step_count: The stage's gradient steps or queries per image.
        is_black_box: Whether the steps are queries.
        warm_start: Whether the stage continues from the candidates with ``best_margins``.
        exempt_progress: From this progress on, an image is never stopped.
    """

    def __init__(
        self,
        clean_margins: Tensor,
        best_margins: Tensor,
        step_count: int,
        is_black_box: bool,
        warm_start: bool,
        exempt_progress: float,
    ) -> None:
        super().__init__(clean_margins, step_count)
        self.clean_margins, self.is_black_box, self.warm_start = clean_margins, is_black_box, warm_start
        self.earlier_progress = (1 - best_margins / clean_margins).clamp(min=0)
        self.exempt_progress = exempt_progress
        self.controls, self.selected_count = torch.zeros_like(self.stopped), 0
        self.interval = max(step_count // CHECKPOINT_COUNT, MIN_QUERIES if is_black_box else MIN_GRADIENT_STEPS)
        self.history = [self.earlier_progress]

    def _select_rows(self, progress: Tensor, step: int) -> Tensor:
        """The images to stop. ``progress`` is NaN for those that have left the stage."""
        if self.warm_start:
            remaining_intervals = (self.step_count - step) / self.interval
            is_slow = progress + (progress - self.history[-1]) * remaining_intervals < 1
            max_gain = min((SHORT_SEARCH_QUERIES / step) ** 0.5, LONG_SEARCH_QUERIES / step)
            is_low = is_slow & (progress + max_gain < 1)
            if step >= MIN_STALL_QUERIES:  # No progress in the second half of the queries so far.
                is_low |= progress < self.history[len(self.history) // 2] + STALL_TOLERANCE
        else:
            ratio = MIN_RELATIVE_PROGRESS + (1 - MIN_RELATIVE_PROGRESS) * step / self.step_count
            is_low = progress < ratio * self.earlier_progress
        # A randomised model can be correct by majority with a clean margin that is not positive.
        is_informative = (progress.maximum(self.earlier_progress) >= MIN_INFORMATIVE_PROGRESS) & (
            self.clean_margins > 0
        )
        return is_low & is_informative & (progress < self.exempt_progress) & ~self.controls

    def __call__(self, step: int, rows: Tensor, margins: Tensor) -> Tensor | None:
        super().__call__(step, rows, margins)
        if not len(self.history) * self.interval <= step < self.step_count:
            return None
        progress = 1 - torch.full_like(self.clean_margins, torch.nan).index_put((rows,), margins) / self.clean_margins
        selected = self._select_rows(progress, step)
        self.history.append(progress)
        if self.is_black_box:
            self.controls |= selected & ((selected.cumsum(0) - 1 + self.selected_count) % CONTROL_PERIOD == 0)
            self.selected_count += int(selected.sum())
        self.stopped |= selected & ~self.controls
        return self.stopped[rows]

    def needs_rerun(self, broken: Tensor) -> bool:
        return bool(self.stopped.any() and (broken & self.controls).sum() > MAX_CONTROL_YIELD * self.controls.sum())
