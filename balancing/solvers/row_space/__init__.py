"""The solver for linear classes with about as many columns as rows, or more."""
