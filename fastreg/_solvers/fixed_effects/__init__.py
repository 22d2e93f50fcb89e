"""Absorbed fixed effects: passes see the columns minus their projection on the indicators of the levels."""
