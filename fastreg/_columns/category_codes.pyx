"""Reductions over categorical codes, for which NumPy's call overhead would exceed the time of a small fit."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport INT32_MAX, int16_t, int32_t, int64_t, int8_t, uint64_t

from fastreg._engine.arena cimport get_pointer

import numpy as np

cdef object empty = np.empty
cdef object zeros = np.zeros

cdef enum:
    # Above this row count, NumPy's SIMD reductions are faster than a scalar loop despite their call overhead.
    MAX_SCALAR_LOOP_ROWS = 4096


cdef struct CodeView:
    const char* data
    Py_ssize_t n_rows, stride, itemsize


cdef CodeView view_codes(object array) except *:
    dtype = array.dtype
    if array.ndim != 1 or dtype.kind != "i" or not (dtype.isnative and array.flags.aligned):
        raise TypeError("codes must be a 1-D array of aligned signed integers, in native byte order")
    cdef Py_buffer buffer
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    cdef CodeView codes = CodeView(<const char*>buffer.buf, buffer.shape[0], buffer.strides[0], buffer.itemsize)
    PyBuffer_Release(&buffer)
    return codes


cdef inline int64_t get_code(CodeView codes, Py_ssize_t row) noexcept nogil:
    cdef const char* element = codes.data + row * codes.stride
    if codes.itemsize == 8:
        return (<const int64_t*>element)[0]
    if codes.itemsize == 4:
        return (<const int32_t*>element)[0]
    return (<const int16_t*>element)[0] if codes.itemsize == 2 else (<const int8_t*>element)[0]


cdef int check_kept_mask(object kept_mask, Py_ssize_t n_rows) except -1:
    if kept_mask is not None and (kept_mask.shape != (n_rows,) or kept_mask.dtype != bool):
        raise ValueError(
            f"kept_mask must be a boolean array of shape ({n_rows},), got {kept_mask.dtype} {kept_mask.shape}"
        )
    return 0


def find_code_range(array):
    """Return ``(min(0, *array), max(-1, *array))``."""
    cdef CodeView codes = view_codes(array)
    cdef int64_t lowest = 0, highest = -1
    cdef Py_ssize_t row
    if codes.n_rows > MAX_SCALAR_LOOP_ROWS:
        return int(array.min(initial=0)), int(array.max(initial=-1))
    for row in range(codes.n_rows):
        lowest = min(lowest, get_code(codes, row))
        highest = max(highest, get_code(codes, row))
    return lowest, highest


def find_distinct_codes(array, kept_mask, Py_ssize_t n_levels):
    """The distinct codes in [0, `n_levels`) in the rows where `kept_mask` is True, or in all rows if it is None."""
    cdef CodeView codes = view_codes(array)
    check_kept_mask(kept_mask, codes.n_rows)
    seen_mask = zeros(n_levels, bool)
    cdef char* is_seen = <char*>get_pointer(seen_mask)
    cdef char* is_kept = NULL if kept_mask is None else <char*>get_pointer(kept_mask)
    cdef Py_ssize_t row, n_seen = 0
    cdef int64_t code
    with nogil:
        for row in range(codes.n_rows):
            code = get_code(codes, row)
            if 0 <= code < n_levels and not is_seen[code] and (not is_kept or is_kept[row]):
                is_seen[code] = True
                n_seen += 1
                if n_seen == n_levels:
                    break
    return seen_mask.nonzero()[0]


def renumber_codes(array, int64_t lowest, Py_ssize_t n_values, kept_mask):
    """Number the distinct values of the rows in `kept_mask` in ascending order, through a direct table.

    Values outside [`lowest`, `lowest` + `n_values`) are missing. Return the int32 code of each row, each code's
    value minus `lowest`, and the first kept row that is missing, or -1. Rows without a code get 0.
    """
    cdef CodeView values = view_codes(array)
    check_kept_mask(kept_mask, values.n_rows)
    if n_values > INT32_MAX:
        raise ValueError(f"n_values={n_values} exceeds the range of int32 codes")
    code_array, seen_mask = empty(values.n_rows, np.int32), zeros(n_values + 1, bool)
    cdef int32_t* codes = <int32_t*>get_pointer(code_array)
    cdef char* is_seen = <char*>get_pointer(seen_mask)
    cdef char* is_kept = NULL if kept_mask is None else <char*>get_pointer(kept_mask)
    cdef Py_ssize_t row, first_missing_row = -1, n_codes = 0
    cdef uint64_t offset
    with nogil:
        for row in range(values.n_rows):
            # The last entry of the table stands for a missing value.
            offset = min(<uint64_t>get_code(values, row) - <uint64_t>lowest, <uint64_t>n_values)
            codes[row] = offset
            if is_kept == NULL or is_kept[row]:
                is_seen[offset] = True
        if is_seen[n_values]:
            first_missing_row = 0
            while codes[first_missing_row] != n_values or (is_kept != NULL and not is_kept[first_missing_row]):
                first_missing_row += 1
    used_offsets = seen_mask[:n_values].nonzero()[0]
    if len(used_offsets) == n_values and is_kept == NULL and first_missing_row < 0:
        return code_array, used_offsets, first_missing_row
    lookup_array = zeros(n_values + 1, np.int32)
    cdef int32_t* lookup = <int32_t*>get_pointer(lookup_array)
    with nogil:
        for row in range(n_values):
            if is_seen[row]:
                lookup[row] = n_codes
                n_codes += 1
        for row in range(values.n_rows):
            codes[row] = lookup[codes[row]]
    return code_array, used_offsets, first_missing_row


def number_pairs(const int32_t[::1] first not None, Py_ssize_t n_first, const int32_t[::1] second not None,
                 Py_ssize_t n_second, kept_mask):
    """Number the distinct pairs of codes in the rows of `kept_mask`, in linear time and without hashing.

    Return each row's int32 code, which is 0 outside `kept_mask`, and the `first` and `second` code of each pair.
    """
    cdef Py_ssize_t n_rows = first.shape[0], row, position, level, n_pairs = 0, start = 0, first_pair
    if second.shape[0] != n_rows or n_rows > INT32_MAX:
        raise ValueError(f"expected equal row counts below 2**31, got {n_rows} and {second.shape[0]}")
    check_kept_mask(kept_mask, n_rows)
    cdef char* is_kept = NULL if kept_mask is None else <char*>get_pointer(kept_mask)
    cdef bint is_direct = n_first * n_second <= n_rows
    cdef int32_t[::1] codes = zeros(n_rows, np.int32)
    cdef int32_t[:, ::1] pairs = empty((2, min(n_first * n_second, n_rows)), np.int32)
    cdef int32_t[::1] pair_codes = np.full(n_first * n_second if is_direct else n_second, -1, np.int32)
    cdef int32_t[::1] ends = zeros(n_first + 1, np.int32), order = empty(0 if is_direct else n_rows, np.int32)
    with nogil:
        for row in range(n_rows if is_direct else 0):
            if is_kept == NULL or is_kept[row]:
                position = first[row] * n_second + second[row]
                if pair_codes[position] < 0:
                    pair_codes[position], pairs[0, n_pairs], pairs[1, n_pairs] = n_pairs, first[row], second[row]
                    n_pairs += 1
                codes[row] = pair_codes[position]
        if not is_direct:
            # After a counting sort by `first`, one table of the `second` codes serves each of its levels in turn.
            for row in range(n_rows):
                if is_kept == NULL or is_kept[row]:
                    ends[first[row] + 1] += 1
            for level in range(n_first):
                ends[level + 1] += ends[level]
            for row in range(n_rows):
                if is_kept == NULL or is_kept[row]:
                    order[ends[first[row]]] = row
                    ends[first[row]] += 1
            for level in range(n_first):
                first_pair = n_pairs
                for position in range(start, ends[level]):
                    row = order[position]
                    if pair_codes[second[row]] < first_pair:
                        pair_codes[second[row]], pairs[0, n_pairs], pairs[1, n_pairs] = n_pairs, level, second[row]
                        n_pairs += 1
                    codes[row] = pair_codes[second[row]]
                start = ends[level]
    return np.asarray(codes), *np.asarray(pairs)[:, :n_pairs]


def is_function_of(const int32_t[::1] outer not None, const int32_t[::1] inner not None, Py_ssize_t n_inner_levels,
                   kept_mask):
    """Whether the rows in `kept_mask` that share a code of `inner` also share their code of `outer`."""
    if outer.shape[0] != inner.shape[0]:
        raise ValueError(f"outer has {outer.shape[0]} rows, but inner has {inner.shape[0]}")
    check_kept_mask(kept_mask, inner.shape[0])
    cdef char* is_kept = NULL if kept_mask is None else <char*>get_pointer(kept_mask)
    cdef int32_t[::1] outer_by_inner = np.full(n_inner_levels, -1, np.int32)
    cdef Py_ssize_t row
    with nogil:
        for row in range(inner.shape[0]):
            if (is_kept == NULL or is_kept[row]) and outer_by_inner[inner[row]] != outer[row]:
                if outer_by_inner[inner[row]] >= 0:
                    break
                outer_by_inner[inner[row]] = outer[row]
        else:
            row = -1
    return row < 0
