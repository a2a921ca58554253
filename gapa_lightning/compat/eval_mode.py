"""Lightning warns of modules in eval mode when training starts, and has no option to say that it is meant."""

from functools import partial

from lightning.pytorch import Trainer

CHECK = "_warn_if_modules_in_eval_mode"


def allow_eval_mode(trainer: Trainer) -> None:
    """For this Trainer's coming fit alone: the call that would warn only takes its stand-in away again."""
    if hasattr(trainer.fit_loop, CHECK):
        vars(trainer.fit_loop)[CHECK] = partial(vars(trainer.fit_loop).pop, CHECK)
