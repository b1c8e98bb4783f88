"""Weighting methods. Apart from the one in `augmented`, none uses an outcome."""

from balancing.estimation.methods.base import Method, Weighting
from balancing.estimation.methods.density_ratio import DensityRatio
from balancing.estimation.methods.means import EntropyBalancing, StableWeights
from balancing.estimation.methods.minimax import Minimax

__all__ = ["DensityRatio", "EntropyBalancing", "Method", "Minimax", "StableWeights", "Weighting"]
