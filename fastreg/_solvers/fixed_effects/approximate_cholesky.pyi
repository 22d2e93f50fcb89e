"""This module has no Python interface."""
