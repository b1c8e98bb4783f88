"""Each member of the stack fits a regression that the others cannot."""

import numpy as np
import pytest

from balancing.estimation.design import WeightingTask
from balancing.estimation.nuisance.folds import assign_folds
from balancing.estimation.nuisance.learners import network
from balancing.estimation.nuisance.learners.ridge import SIGNAL_TO_NOISE_RATIOS, RidgePath
from balancing.estimation.nuisance.learners.splines import RankSplines, Splines
from balancing.estimation.nuisance.learners.stepwise import select_regressors
from balancing.estimation.nuisance.model_inputs import ModelInputs
from balancing.estimation.nuisance.stack import Stack

pytestmark = pytest.mark.filterwarnings("error")


def compute_stack_error(x, regression, noise_std):
    """Return the mean squared error of the out-of-fold predictions, over the noise variance."""
    n, d = x.shape
    y = regression + noise_std * np.random.default_rng(1).normal(size=n)
    p = np.full(n, 1 / n)
    task = WeightingTask(x, x, p, p, list(map(str, range(d))), (1, 1), True, np.arange(n))
    inputs = ModelInputs.from_task(task, y)
    stack = Stack.fit(inputs, assign_folds(np.arange(n), None, 0, 5), [])
    return np.var(inputs.y_scale * stack.predictions[inputs.source] - regression) / noise_std**2


def draw_rows(row_count, column_count):
    return np.random.default_rng(0).normal(size=(row_count, column_count))


def test_ridge_fits_many_small_coefficients():
    x = draw_rows(200, 100)
    # Least squares on 160 training rows would give 100 / (160 − 100).
    assert compute_stack_error(x, x.sum(axis=1), 1.0) < 1.3 * 100 / 60


def test_splines_fit_steps_and_products_of_skewed_columns():
    x = np.exp(draw_rows(600, 8) / 2)
    regression = 3 * x[:, 0] * x[:, 1] + 2 * (x[:, 2] > 1) * x[:, 3]
    assert compute_stack_error(x, regression, 0.5) < 0.55


def test_rank_splines_fit_logarithms_of_skewed_columns():
    z = draw_rows(400, 4)
    assert compute_stack_error(np.exp(2 * z), z[:, 0] * z[:, 1] + z[:, 2] * z[:, 3], 0.5) < 0.7


def test_kernel_ridge_fits_function_of_oblique_projection():
    x = draw_rows(300, 12)
    assert compute_stack_error(x, 3 * np.tanh(x.sum(axis=1) / 2), 0.3) < 1


def test_network_fits_sum_of_oblique_kinks():
    x = draw_rows(3000, 10)
    directions = np.linalg.qr(np.random.default_rng(2).normal(size=(10, 10)))[0]
    assert compute_stack_error(x, np.abs(x @ directions).sum(axis=1), 0.5) < 0.9


def test_network_step_matches_finite_differences():
    rng, width = np.random.default_rng(0), network._WIDTH
    x, y = np.c_[rng.normal(size=(256, 2)), np.ones(256)], rng.normal(size=256)

    def split_layers(vector):
        first, second, output = np.split(vector, [3 * width, (width + 4) * width])
        return first.reshape(3, width), second.reshape(-1, width), output

    def compute_loss(vector):
        first, second, output = split_layers(vector)
        hidden = (x @ first).clip(0) @ second[:-1] + second[-1]
        return np.mean((hidden.clip(0) @ output[:-1] + output[-1] - y) ** 2) / 2

    start, direction = rng.normal(size=(2, (width + 5) * width + 1)) / 7
    parameters, gradient, *_ = state = tuple(np.float32([start, *3 * [0 * start]]))
    layers, batches = map(split_layers, state[:2]), (np.float32([x]), np.float32([y]))
    network._run_adam(state, *layers, *batches, 0, 1, 10**15)
    change = compute_loss(start + 1e-7 * direction) - compute_loss(start - 1e-7 * direction)
    assert gradient @ direction == pytest.approx(change / 2e-7, rel=1e-4)
    # The first step is a tenth of the learning rate, against the gradient's sign.
    is_active = np.abs(gradient) > 1e-5
    expected = start - 0.002 * np.sign(gradient)
    assert parameters[is_active] == pytest.approx(expected[is_active], abs=1e-6)


def test_network_is_compiled_only_for_many_steps_and_gives_same_fit(monkeypatch):
    x = draw_rows(1000, 3)
    with monkeypatch.context() as patch:
        patch.delattr(network, "_compile_adam")
        expected = network.Network.fit(x, np.abs(x).sum(axis=1)).predict(x)
    monkeypatch.setattr(network, "_MIN_COMPILED_STEP_COUNT", 1)
    actual = network.Network.fit(x, np.abs(x).sum(axis=1)).predict(x)
    assert actual == pytest.approx(expected, abs=1e-3)


def test_rank_splines_keep_scores_of_selected_columns_only():
    x = 1.0 * (draw_rows(200, 10) > 0)
    assert list(RankSplines.fit(x, x[:, 7]).scores) == [7]


def test_splines_find_interaction_without_main_effects():
    x = draw_rows(400, 40)
    y = x[:, 17] * x[:, 29] + np.random.default_rng(1).normal(size=400)
    terms = Splines.fit(x, y).terms
    assert [factor.column for factor in terms[0]] == [17, 29]


def test_splines_limit_extrapolation_by_leverage():
    x = draw_rows(200, 2)
    model = Splines.fit(x, x[:, 0] * x[:, 1])
    near, far = model.predict(np.array([[2.0, 2.0], [1e3, 1e3]]))
    assert near == pytest.approx(4, abs=0.2)
    # A leverage of 10 lies √(10·200) standard deviations from the mean.
    assert far == pytest.approx(np.sqrt(2000) * np.std(x[:, 0] * x[:, 1]), rel=1e-6)


@pytest.mark.parametrize("start_count", [0, 3])
def test_stepwise_selection_matches_least_squares_on_the_active_columns(start_count):
    x = draw_rows(200, 8)
    x -= x.mean(axis=0)
    y = x[:, [1, 5]] @ [1.0, -2.0] + np.random.default_rng(1).normal(size=200)
    selection = select_regressors(np.vstack([x.T, y - y.mean()]), np.full(8, 12.0), start_count)
    assert selection.indices.tolist() == [1, 5]
    assert selection.coefficients == pytest.approx(np.linalg.lstsq(x[:, [1, 5]], y)[0])


@pytest.mark.parametrize("shape", [(30, 4), (10, 25)])
def test_ridge_path_matches_normal_equations(shape):
    x, y = draw_rows(*shape), np.random.default_rng(1).normal(size=shape[0])
    x -= x.mean(axis=0)
    expected = np.linalg.solve(x.T @ x + np.eye(shape[1]) / SIGNAL_TO_NOISE_RATIOS[55], x.T @ y)
    assert RidgePath.fit(x, y, 1.0).compute_coefficients(55) == pytest.approx(expected)
