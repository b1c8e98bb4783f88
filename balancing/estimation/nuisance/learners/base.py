"""The interface of a fitted regression model."""

from collections.abc import Callable
from typing import Protocol

from balancing.utils.arrays import Array


class Regression(Protocol):
    def predict(self, x: Array) -> Array:
        """Return predictions of shape (n,) for rows of shape (n, d), up to a constant."""

    def compute_features(self, x: Array) -> Array:
        """Return the model's basis functions, of shape (n, k).

        They are scaled so that their coefficients have a standard normal prior.
        """


type Learner = Callable[[Array, Array], Regression]  # fits a model to x (n, d) and y (n,)
