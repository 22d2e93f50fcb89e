"""The thread limit for the evaluation of a formula, which runs far below the public call that sets it."""

from contextvars import ContextVar

FORMULA_THREADS: ContextVar[int | None] = ContextVar("FORMULA_THREADS", default=1)
