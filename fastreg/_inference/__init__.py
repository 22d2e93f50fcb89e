"""Covariance estimators, test statistics and log-likelihoods."""
