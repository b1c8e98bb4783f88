"""The solver for `Lipschitz` and `SupNorm` with linear constraints or an added `Linear` class."""
