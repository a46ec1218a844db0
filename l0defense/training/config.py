"""The settings of a training run."""

from dataclasses import dataclass
from typing import Literal, get_args, get_type_hints

from l0defense.training.objectives import OBJECTIVES
from l0defense.utils.validation import validate_choice, validate_integer, validate_number


def _validate_literals(settings: object, *names: str) -> None:
    for name in names:
        validate_choice(name, getattr(settings, name), get_args(get_type_hints(type(settings))[name]))


@dataclass
class Recipe:
    """The optimizer, schedule and augmentations. Every augmentation except dither precedes the attack.

    Args:
        inputs: The classifier's training input: the defence's output, the top-k projection with the defence's k (as
            in the papers), or the unprocessed images.
        epochs: The number of passes over the training images.
        batch_size: Images per step, summed over all processes.
        optimizer: AdamW, Muon, RMSprop, or SGD with momentum.
        learning_rate: The peak rate, with warm-up over the first 5% of the steps and decay to 0 over the last 60%.
        weight_decay: Passed to the optimizer.
        label_smoothing: The fraction of each label's probability that is spread over all classes.
        shift: Translate each image by up to this many pixels.
        flip: Mirror half of the images.
        noise: Set up to this many random pixels of each image to corners of the colour cube.
        seed: Determines the initial weights, the image order and all other random samples.
        dither: Add Gaussian noise after the defence, with a standard deviation of up to this value.
        warp: The standard deviation, in pixels, of a smooth random displacement field.
        haze: Add Gaussian noise or raise the black level, by up to this value, before the defence.
        haze_share: The probability that an image receives haze.
        early_stopping: Stop after this many epochs without a better validation score, and keep the weights of the
            best epoch. 0 runs all epochs and keeps the last.
        mixed_precision: Run the objective, including its attack, under bfloat16 autocast.
        head_learning_rate: The peak rate of the last linear or convolutional layer. Default: learning_rate.
        zoom: Enlarge a random crop whose sides are shorter by up to this fraction.
        cutout: Set a square of this side, at a random position, to grey.
    """

    inputs: Literal["defended", "compressed", "plain"] = "defended"
    epochs: int = 10
    batch_size: int = 64
    optimizer: Literal["adamw", "muon", "rmsprop", "sgd"] = "adamw"
    learning_rate: float = 0.002
    weight_decay: float = 0.02
    label_smoothing: float = 0.0
    shift: int = 0
    flip: bool = False
    noise: int = 0
    seed: int = 0
    dither: float = 0.0
    warp: float = 0.0
    haze: float = 0.0
    haze_share: float = 0.25
    early_stopping: int = 0
    mixed_precision: bool = False
    head_learning_rate: float | None = None
    zoom: float = 0.0
    cutout: int = 0

    def __post_init__(self) -> None:
        _validate_literals(self, "inputs", "optimizer")
        for name in ("epochs", "batch_size"):
            validate_integer(name, getattr(self, name), 1)
        for name in ("shift", "noise", "seed", "early_stopping", "cutout"):
            validate_integer(name, getattr(self, name), 0)
        for name in ("learning_rate", "weight_decay", "dither", "warp", "haze"):
            validate_number(name, getattr(self, name), 0)
        for name in ("label_smoothing", "haze_share"):
            validate_number(name, getattr(self, name), 0, 1)
        validate_number("head_learning_rate", self.head_learning_rate or 0, 0)
        validate_number("zoom", self.zoom, 0, 0.9)


@dataclass
class Adversary:
    """The training objective and its attack, which runs through the defence.

    Args:
        attack: The objective: none (cross-entropy), sparse, pgd (L-infinity, Madry et al.), or another registered name.
        pixels: The pixel budget. For the sparse attack, each batch samples between half of it and all of it.
        epsilon: The L-infinity budget of pgd.
        steps: Gradient steps per attack.
        share: The fraction of each batch that is attacked.
        consistency: The weight of the TRADES loss, which fits the prediction on an attacked image to that on its
            clean copy. At 0, attacked images are trained on the true label.
        decoys: Copy the sparse attack's pixels onto the unattacked images of the batch, replacing their sparse noise,
            so that these pixels do not reveal the label.
        temperature: The scale, in pixels, of the interval objective's softmax.
        loss_exponent: The q of the interval objective's generalised cross-entropy. A higher value reduces the weight
            of images that are far from a certificate. 0 gives the standard cross-entropy.
    """

    attack: str = "none"
    pixels: int = 24
    epsilon: float = 0.3
    steps: int = 6
    share: float = 0.5
    consistency: float = 0.0
    decoys: bool = False
    temperature: float = 6.0
    loss_exponent: float = 0.3

    def __post_init__(self) -> None:
        validate_choice("attack", self.attack, OBJECTIVES)
        validate_integer("pixels", self.pixels, 1)
        validate_integer("steps", self.steps, 1)
        validate_number("epsilon", self.epsilon, 0, 1)
        validate_number("share", self.share, 0, 1)
        validate_number("consistency", self.consistency, 0)
        validate_number("temperature", self.temperature, 0.01)
        validate_number("loss_exponent", self.loss_exponent, 0, 1)
