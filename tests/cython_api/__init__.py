"""Tests of `fastreg.cython_api`."""
