"""What every method returns. Tensors have the shape of the model's output, in the model's own units."""

from typing import TYPE_CHECKING

from gapa_lightning.core.prediction import mapped  # noqa: F401
from gapa_lightning.core.prediction.base import Prediction
from gapa_lightning.core.prediction.classes import ClassPrediction
from gapa_lightning.core.prediction.regression import RegressionPrediction

__all__ = ["AnyPrediction", "ClassPrediction", "Prediction", "RegressionPrediction"]

# The task is known only at run time. To a type checker, a call's result has the methods of both kinds.
if TYPE_CHECKING:

    class AnyPrediction(RegressionPrediction, ClassPrediction): ...  # type: ignore[misc]
else:
    AnyPrediction = Prediction
