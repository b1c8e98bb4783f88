"""The regression models of the default stack. Each is fitted to standardized covariates."""
