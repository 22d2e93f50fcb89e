"""Construction of a validated design matrix and its schema from columns and formula terms."""
