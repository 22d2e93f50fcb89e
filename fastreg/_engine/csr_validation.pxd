# Validate the index arrays of a CSR matrix. Both loops are branch-free, so that they vectorise.

from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

ctypedef fused Index:
    int32_t
    int64_t

cdef enum:
    INDEX_CHUNK = 1 << 20  # indices counted at a time, so that the count fits the index type


cdef inline bint has_invalid_indptr(const Index* indptr, Py_ssize_t n_rows, Py_ssize_t n_entries) noexcept nogil:
    """Whether indptr[0] to indptr[n_rows] decrease anywhere, or leave the range 0 to `n_entries`."""
    cdef Index is_invalid = indptr[0] < 0 or indptr[n_rows] > n_entries
    cdef Py_ssize_t i
    for i in range(n_rows):
        is_invalid |= indptr[i] > indptr[i + 1]
    return is_invalid != 0


cdef inline bint is_out_of_range(Index index, Index width) noexcept nogil:
    """One unsigned comparison covers negative indices too."""
    if Index is int32_t:
        return <uint32_t>index >= <uint32_t>width
    else:
        return <uint64_t>index >= <uint64_t>width


cdef inline bint has_invalid_indices(const Index* indices, Py_ssize_t first, Py_ssize_t last, Index width,
                                     Py_ssize_t* n_descents) noexcept nogil:
    """Whether any of indices[first:last] is outside 0 to `width` - 1.

    Unless `n_descents` is NULL, the same pass adds to it the number of indices that do not exceed their predecessor.
    """
    cdef Index is_invalid = 0, chunk_descents
    cdef Py_ssize_t start, k
    if n_descents and first < last:
        is_invalid = is_out_of_range(indices[first], width)
        first += 1
    for start from first <= start < last by INDEX_CHUNK:
        chunk_descents = 0
        for k in range(start, min(start + INDEX_CHUNK, last)):
            is_invalid |= is_out_of_range(indices[k], width)
            if n_descents:
                chunk_descents += indices[k] <= indices[k - 1]
        if n_descents:
            n_descents[0] += chunk_descents
    return is_invalid != 0
