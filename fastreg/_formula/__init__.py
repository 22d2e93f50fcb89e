"""Formula parsing, and the evaluation of the expressions inside a formula."""
