"""What the kernel solver needs to know about a squared IPM."""

from typing import Protocol

from balancing.data.support import RowGroups
from balancing.kernels.pivoted_cholesky import CholeskyFactor
from balancing.utils.arrays import Array, Index


class GramOperator(Protocol):
    """A positive semidefinite matrix K, with these methods of `Gram`."""

    def multiply_vector(self, v: Array, single_precision: bool = False) -> Array: ...

    def extract_submatrix(self, indices: Index) -> Array: ...

    def extract_rows(self, indices: Index) -> Array: ...

    def multiply_submatrix(self, indices: Index, x: Array, single_precision: bool) -> Array: ...


class KernelQuadratic(Protocol):
    """The quadratic ν′·K·ν + 2·b′·ν in ν = q − r, for the probabilities r of n groups of rows."""

    @property
    def groups(self) -> RowGroups: ...

    @property
    def source_q(self) -> Array:
        """The vector q, of shape (n,)."""

    @property
    def mean_embedding(self) -> Array:
        """The vector b, of shape (n,)."""

    @property
    def variance(self) -> float:
        """The scale of K: the variance of the points in the RKHS."""

    @property
    def residual_variance(self) -> float:
        """`GramProbe.residual_variance`, or 0 if it is unknown. Pairwise descent requires it."""

    @property
    def diagonal(self) -> Array:
        """The diagonal of K, which further entries may follow."""

    @property
    def sketch(self) -> CholeskyFactor:
        """A low-rank factor of K, which further rows may follow. Its pivots are not used."""

    def compute_sketched_embedding(self) -> Array:
        """Return the b that goes with `sketch`."""

    def make_gram(self) -> GramOperator:
        """Return K."""
