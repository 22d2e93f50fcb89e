# The status codes of the fits in a batch. _results/batch_result.py lists their names in the same order.

cpdef enum:
    STATUS_OK, STATUS_ALIASED, STATUS_TOO_FEW_ROWS, STATUS_SEPARATED, STATUS_NOT_CONVERGED, STATUS_FIRTH
    STATUS_PERFECT_FIT, STATUS_FILTERED
