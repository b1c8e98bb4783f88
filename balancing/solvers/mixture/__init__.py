"""The solver for combinations of `RKHS` and `Linear` classes."""
