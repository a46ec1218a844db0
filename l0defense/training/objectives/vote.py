"""The objective for the classifier inside a ``PartitionVote``."""

from torch import Tensor

from l0defense.training.objectives.base import Objective, register_objective


@register_objective("vote")
class VoteObjective(Objective):
    """Cross-entropy on one random view of each image."""

    def score_images(self, images: Tensor, labels: Tensor) -> Tensor:
        """The probability of the label on one view: an estimate of its vote share, which determines the radius."""
        return self.model(images).softmax(1).gather(1, labels[:, None])[:, 0]
