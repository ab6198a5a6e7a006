"""What the stage `ops` checks, for the shapes with experts. They take a stage's time by themselves."""

from gpu_stages.ops import check_shapes
from gpu_stages.trial import Trial


def run(trial: Trial) -> None:
    check_shapes(trial, trial.sizes.expert_shapes)
