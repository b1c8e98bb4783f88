"""A multilayer perceptron, for oblique and high-order effects that take many rows to learn.

References:
    Kingma and Ba (2014), Adam: a method for stochastic optimization.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from balancing.utils.arrays import Array, make_row_slices
from balancing.utils.compilation import compile_function, iterate_entries

_WIDTH, _BATCH_SIZE = 48, 256
_ROWS_PER_EPOCH, _MAX_EPOCH_COUNT, _MAX_STEP_COUNT = 100, 30, 15_000
_LEARNING_RATE, _PRIOR_PRECISION = 0.02, 40.0
# The two forms of `_run_adam` may round differently, so only the step count chooses between them.
_MIN_COMPILED_STEP_COUNT = 4000


@dataclass(frozen=True, eq=False)
class Network:
    """Two rectified hidden layers and a linear output.

    The number of epochs grows with the rows. On few rows the output stays near its initial value
    of 0, since a network would add only the noise of its random initial weights to the stack.
    """

    hidden_layers: list[np.ndarray]  # in single precision; each one's last row holds the biases
    coefficients: Array

    @classmethod
    def fit(cls, x: Array, y: Array) -> Self:
        *hidden_layers, output = _train_layers(x, (y - y.mean()) / (y.std() or 1.0))
        return cls(hidden_layers, y.std() * output[:-1].astype(np.float64))

    def predict(self, x: Array) -> Array:
        return self._compute_hidden_units(x) @ self.coefficients

    def compute_features(self, x: Array) -> Array:
        return self._compute_hidden_units(x) * np.sqrt(np.mean(self.coefficients**2))

    def _compute_hidden_units(self, x: Array) -> Array:
        values = x.astype(np.float32)
        for layer in self.hidden_layers:
            values = values @ layer[:-1]
            values += layer[-1]
            values *= values > 0
        return values.astype(np.float64)


def _train_layers(x: Array, y: Array) -> tuple[np.ndarray, ...]:
    """Minimize the squared error by Adam, with a learning rate that falls linearly to 0."""
    # Each fold gets its own initial weights, so that the folds' mean averages over them.
    rng, (n, d) = np.random.default_rng(zlib.crc32(y.tobytes())), x.shape
    ends = np.cumsum([(d + 1) * _WIDTH, (_WIDTH + 1) * _WIDTH, _WIDTH + 1])
    state = tuple(np.zeros((4, ends[-1]), np.float32))

    def split_layers(vector: np.ndarray) -> tuple[np.ndarray, ...]:
        first, second, output = np.split(vector, ends[:-1])
        return first.reshape(-1, _WIDTH), second.reshape(-1, _WIDTH), output

    layers, gradients = split_layers(state[0]), split_layers(state[1])
    for layer in layers[:-1]:
        layer[:-1] = rng.normal(size=layer[:-1].shape) / np.sqrt(len(layer) - 1)
    inputs, outputs = np.ones((n, d + 1), np.float32), y.astype(np.float32)
    inputs[:, :-1] = x
    epoch_count = min(n // _ROWS_PER_EPOCH, _MAX_EPOCH_COUNT)
    step_count = min(epoch_count * n // _BATCH_SIZE, _MAX_STEP_COUNT)
    run_adam = _compile_adam() if step_count >= _MIN_COMPILED_STEP_COUNT else _run_adam
    for steps in make_row_slices((step_count, _BATCH_SIZE * (d + 1)), 2**18):
        rows = rng.integers(n, size=(steps.stop - steps.start, _BATCH_SIZE))
        batches = inputs.take(rows, axis=0), outputs.take(rows)
        run_adam(state, layers, gradients, *batches, steps.start, step_count, n)
    return layers


@cache
def _compile_adam() -> Callable[..., None]:
    return compile_function(_run_adam)


def _run_adam(
    state: tuple[np.ndarray, ...],
    layers: tuple[np.ndarray, ...],
    gradients: tuple[np.ndarray, ...],
    x: np.ndarray,
    y: np.ndarray,
    first_step: int,
    step_count: int,
    row_count: int,
) -> None:
    """Take a step on each of k batches, in place and in single precision.

    Args:
        state: The parameters, their gradient, and its running mean and mean square.
        layers: Each layer's view of the parameters.
        gradients: Each layer's view of the gradient.
        x: Of shape (k, _BATCH_SIZE, d + 1), with a last column of ones.
        y: Of shape (k, _BATCH_SIZE).
        first_step: The number of earlier steps.
        step_count: The number of steps in the whole training.
        row_count: The number of training rows.
    """
    parameters, gradient, mean, square = state
    first, second, output = layers
    # A layer's activations have a row for each unit, and a row of ones for the next one's biases.
    activations = np.ones((2, _WIDTH + 1, _BATCH_SIZE), np.float32)
    deltas = np.empty((2, _WIDTH, _BATCH_SIZE), np.float32)
    flat_activations, flat_deltas = activations.reshape(2, -1), deltas.reshape(2, -1)
    zeros = np.zeros(_WIDTH * _BATCH_SIZE, np.float32)

    def rectify_activations(layer: int) -> None:
        values = flat_activations[layer]
        for i in iterate_entries(len(zeros)):
            values[i] = np.maximum(values[i], zeros[i])

    def mask_deltas(layer: int) -> None:
        values, masked = flat_activations[layer], flat_deltas[layer]
        for i in iterate_entries(len(zeros)):
            masked[i] *= values[i] > np.float32(0)

    for batch in range(len(y)):
        np.dot(first.T, x[batch].T, activations[0, :-1])
        rectify_activations(0)
        np.dot(second.T, activations[0], activations[1, :-1])
        rectify_activations(1)
        errors = (np.dot(output, activations[1]) - y[batch]) * np.float32(1 / _BATCH_SIZE)

        np.dot(activations[1], errors, gradients[2])
        np.dot(output[:-1].reshape(-1, 1), errors.reshape(1, -1), deltas[1])
        mask_deltas(1)
        np.dot(activations[0], deltas[1].T, gradients[1])
        np.dot(second[:-1], deltas[1], deltas[0])
        mask_deltas(0)
        np.dot(x[batch].T, deltas[0].T, gradients[0])

        step, noise = first_step + batch, _BATCH_SIZE * float(np.dot(errors, errors))
        weight_decay = np.float32(_PRIOR_PRECISION * noise / row_count)
        square_rate = np.float32(max(0.01, 1 / (step + 1)))
        learning_rate = np.float32(_LEARNING_RATE * (1 - step / step_count))
        for i in iterate_entries(len(parameters)):
            slope = gradient[i] + weight_decay * parameters[i]
            mean[i] += np.float32(0.1) * (slope - mean[i])
            square[i] += square_rate * (slope * slope - square[i])
            update = np.divide(learning_rate * mean[i], np.sqrt(square[i] + np.float32(1e-16)))
            # Weight decay would take unused weights to subnormal numbers, whose arithmetic is slow.
            parameters[i] = parameters[i] - update + np.float32(1e-10)
