# The Gram matrix of unshifted columns.

from fastreg._engine.arena cimport Arena
from fastreg._engine.table_source cimport TableSource

cdef enum:
    MAX_PLAIN_WIDTH = 2000  # more columns need the memory check of the full validation


cdef Py_ssize_t sum_raw_gram(TableSource source, Arena arena, double* matrix, double* cross_products) except -2 nogil
