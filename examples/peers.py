"""The benchmark problems as solved by other packages, sharing no code with `balancing`.

Each `prepare_*` function does any setup that is not timed, and returns the function to time. That
function returns weights with mean 1, or None if the peer solves a different problem. libsvm and
iterative proportional fitting run to our accuracy, and the others with their default settings.
"""

import warnings

import cvxpy as cp
import numpy as np
from scipy.spatial.distance import cdist


def _compute_kernel_terms(source, target):
    """Return K and b in IPM² = r′Kr − 2b′r + constant, at bandwidth √d."""
    gamma = 1 / (2 * source.shape[1])
    gram = np.exp(-gamma * cdist(source, source, "sqeuclidean"))
    return gram, np.exp(-gamma * cdist(source, target, "sqeuclidean")).mean(axis=1)


def _solve_for_weights(problem, solver, weights):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        problem.solve(solver=solver)
    return weights.value


def prepare_cvxpy_kernel(source, target, sigma2, solver, use_entropy=False):
    n = len(source)
    gram, mean_embedding = _compute_kernel_terms(source, target)
    quadratic = gram if use_entropy else gram + sigma2 * n * np.eye(n)

    def run_solver():
        r = cp.Variable(n, nonneg=not use_entropy)
        objective = cp.quad_form(r, cp.psd_wrap(quadratic)) - 2 * mean_embedding @ r
        if use_entropy:
            objective -= sigma2 * cp.sum(cp.entr(n * r)) / n
        problem = cp.Problem(cp.Minimize(objective), [cp.sum(r) == 1])
        return _solve_for_weights(problem, solver, n * r)

    return run_solver


def prepare_libsvm_kernel(source, target, sigma2, use_energy):
    """A one-class support vector machine whose dual is the same program. The kernel is timed."""
    from sklearn.metrics.pairwise import rbf_kernel
    from sklearn.svm import OneClassSVM

    n, gamma = len(source), 1 / (2 * source.shape[1])

    def compute_kernel(rows):
        return -cdist(source, rows) if use_energy else rbf_kernel(source, rows, gamma=gamma)

    def run_solver():
        matrix, mean_embedding = compute_kernel(source), compute_kernel(target).mean(axis=1)
        matrix -= mean_embedding
        matrix -= mean_embedding[:, None]
        matrix.flat[:: n + 1] += n * sigma2
        model = OneClassSVM(kernel="precomputed", nu=1 / n, tol=1e-9, cache_size=1000).fit(matrix)
        return n * np.bincount(model.support_, model.dual_coef_[0], n)

    return run_solver


def prepare_daqp_kernel(source, target, sigma2):
    import daqp

    n = len(source)
    gram, mean_embedding = _compute_kernel_terms(source, target)
    quadratic = gram + sigma2 * n * np.eye(n)
    # Bounds on the variables come first; sense 5 marks the equality.
    upper, lower = np.append(np.full(n, 1e30), 1), np.append(np.zeros(n), 1)
    sense = np.append(np.zeros(n), 5).astype(np.intc)
    return lambda: (
        n * daqp.solve(quadratic, -mean_embedding, np.ones((1, n)), upper, lower, sense)[0]
    )


def prepare_skada_kernel(source, target):
    """Kernel mean matching by Frank-Wolfe steps. It builds its own kernel matrix."""
    from skada import KMMReweightAdapter

    rows, domain = np.vstack([source, target]), np.repeat([1, -1], [len(source), len(target)])

    def run_solver():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            KMMReweightAdapter(gamma=1 / (2 * source.shape[1])).fit(rows, sample_domain=domain)

    return run_solver


def prepare_clarabel_transport(source, target, mu):
    """The dual, with a constraint for each source-target pair."""
    costs = cdist(source, target)
    n, m = costs.shape

    def run_solver():
        source_potentials, target_potentials = cp.Variable(n), cp.Variable(m)
        value = cp.sum(target_potentials) / m - cp.sum_squares(source_potentials) / (4 * n)
        constraint = target_potentials[None, :] - source_potentials[:, None] <= mu * costs
        problem = cp.Problem(cp.Maximize(value), [constraint])
        return _solve_for_weights(problem, "CLARABEL", source_potentials / 2)

    return run_solver


def prepare_pot_transport(source, target):
    """Optimal transport between the same points, with fixed uniform marginals."""
    import ot

    costs = cdist(source, target)

    def run_solver():
        ot.emd2([], [], costs, numItermax=10**9)

    return run_solver


def prepare_calibration(source, target, use_entropy):
    import empirical_calibration as ec

    objective = ec.Objective.ENTROPY if use_entropy else ec.Objective.QUADRATIC
    return lambda: len(source) * ec.calibrate(source, target, objective=objective)[0]


def prepare_clarabel_linear(source, target, sigma2, ipm_norm):
    """The primal with nonnegative weights, whose IPM is a norm of the mean differences."""
    n = len(source)

    def run_solver():
        r = cp.Variable(n, nonneg=True)
        imbalance = target.mean(axis=0) - r @ source
        bias = cp.sum_squares(imbalance) if ipm_norm == 2 else cp.norm(imbalance, ipm_norm) ** 2
        objective = cp.Minimize(bias + sigma2 * n * cp.sum_squares(r))
        return _solve_for_weights(cp.Problem(objective, [cp.sum(r) == 1]), "CLARABEL", n * r)

    return run_solver


def prepare_proportional_fitting(table, margins):
    """Rake to one margin at a time with `bincount`, to a relative error of 1e-9 in every share."""

    def run_solver():
        codes = [table[name].cat.codes.to_numpy(np.intp) for name in margins]
        shares = [
            np.array([margins[x][level] for level in table[x].cat.categories]) for x in margins
        ]
        r, error = np.full(len(table), 1 / len(table)), np.inf
        while error > 1e-9:
            error = 0.0
            for column, share in zip(codes, shares, strict=True):
                factors = share / np.bincount(column, r, len(share))
                r *= factors[column]
                error = max(error, np.abs(factors - 1).max())
        return len(table) * r

    return run_solver


def prepare_pandas_grouping(source, target):
    """Only assigns each row to its group of equal rows, and computes no weights."""
    import pandas as pd

    table = pd.DataFrame(np.vstack([source, target]))

    def group_rows():
        table.groupby(list(table.columns), sort=False).ngroup()

    return group_rows
