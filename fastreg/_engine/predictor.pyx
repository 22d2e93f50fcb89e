"""Apply a fit's coefficients to rows."""

cimport cython
from libc.math cimport fabs, isfinite
from libc.string cimport memset

from fastreg._engine.reductions cimport (
    INVALID, LARGEST_DEPENDENCY_RESIDUAL, MEAN, PREDICT, RESPONSE_RESIDUAL, UNSCALED_VARIANCE, OutputKind, PassRequest,
)
from fastreg._engine.arena cimport Arena, get_pointer
from fastreg._engine.table_source cimport TableSource
from fastreg._engine.table cimport Table
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport PAD

import numpy as np

from fastreg._engine.reductions import SEPARATION_TOLERANCE

cdef object empty = np.empty
cdef double C_SEPARATION_TOLERANCE = SEPARATION_TOLERANCE


@cython.final
cdef class Predictor:
    """Immutable, so it can be shared between threads.

    The rows of `vectors` are coefficients of the shifted columns: `n_outputs` outputs, `n_directions` separating
    directions, then linear dependencies, scaled so that a row which satisfies one has a residual of at most 1.
    """

    cdef Arena arena
    cdef PassRequest request

    def __cinit__(self, family, shift, vectors, Py_ssize_t n_outputs, Py_ssize_t n_directions, inverse_factor=None):
        cdef Py_ssize_t n_vectors = len(vectors), n_columns = len(shift)
        if (
            np.shape(vectors) != (n_vectors, n_columns)
            or not 0 < n_outputs <= n_vectors - n_directions <= n_vectors
            or (inverse_factor is not None and np.shape(inverse_factor) != (n_columns, n_columns))
        ):
            raise ValueError(
                f"inconsistent arguments: len(shift)={n_columns}, vectors.shape={np.shape(vectors)}, "
                f"n_outputs={n_outputs}, n_directions={n_directions}, inverse_factor.shape={np.shape(inverse_factor)}"
            )
        self.arena = Arena()
        self.request.kind = PREDICT
        self.request.n_columns = n_columns
        self.request.family.distribution, self.request.family.link, self.request.family.parameter = family
        self.request.shift = self.arena.copy_vector(np.concatenate([shift, np.zeros(n_outputs)]))
        self.request.vectors = self.arena.copy_matrix(vectors)
        self.request.n_vectors = n_vectors
        self.request.n_leading = n_outputs
        self.request.n_directions = n_directions
        if inverse_factor is not None:
            self.request.inverse_cholesky_factor = self.arena.copy_matrix(inverse_factor)

    def predict_table(self, Table table not None, int output_kind, bint is_single_target, threads=None):
        """Return the values, whether any row is invalid, and whether any row may violate a linear dependency."""
        cdef PassRequest request = self.request
        cdef Py_ssize_t n_rows = table.view.n_rows
        cdef double[2 * 7 * PAD] sums  # high and low parts, each of get_sums_length(PAD, False)
        if (
            1 + table.view.width != request.n_columns
            or (output_kind == UNSCALED_VARIANCE) != (request.inverse_cholesky_factor.data != NULL)
            or table.view.n_targets != (request.n_leading if output_kind >= RESPONSE_RESIDUAL else 0)
        ):
            raise ValueError(
                f"a table with width={table.view.width} and n_targets={table.view.n_targets} does not match "
                f"output_kind={output_kind} of a fit with "
                f"width={request.n_columns - 1} and n_outputs={request.n_leading}"
            )
        values = empty(n_rows) if is_single_target and request.n_leading == 1 else empty((n_rows, request.n_leading))
        request.output = get_pointer(values)
        request.output_kind = <OutputKind>output_kind
        cdef TableSource source = TableSource.__new__(TableSource, table,
                                                      ExecutionContext.__new__(ExecutionContext, threads))
        with nogil:
            source.run(&request, sums)
        source.context.check_status()
        return values, sums[<int>INVALID] != 0, sums[<int>LARGEST_DEPENDENCY_RESIDUAL] > 1

    def predict_row(self, list row not None, int output_kind):
        """Return the linear predictor or mean of `row`, or None if it needs more than a dot product."""
        cdef const PassRequest* request = &self.request
        cdef double[PAD] eta
        cdef double total, tolerance
        cdef Py_ssize_t c, j
        if len(row) != request.n_columns - 1 or request.n_leading != 1:
            return None
        memset(eta, 0, sizeof(eta))
        for c in range(request.n_vectors):
            total = request.vectors.data[c * request.vectors.ld]
            for j in range(1, request.n_columns):
                total += request.vectors.data[c * request.vectors.ld + j] * (<double>row[j - 1] - request.shift[j])
            tolerance = C_SEPARATION_TOLERANCE if c <= request.n_directions else 1
            if not isfinite(total) or (c and fabs(total) > tolerance):
                return None
            if not c:
                eta[0] = total
        if output_kind == MEAN:
            simd.apply_inverse_link(request.family.link, eta, PAD)
        values = empty(1)
        get_pointer(values)[0] = eta[0]
        return values
