"""Tests, marginal effects and diagnostics of a fit. `Fit` imports these modules on first use."""
