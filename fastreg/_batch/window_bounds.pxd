# The rows that each window spans, and the ranges of windows that the solvers take.
#
# A position is an index into GroupIndex.order. The window at a position ends there.

from libc.stdint cimport int64_t, uint64_t

from fastreg._engine.group_index cimport GroupIndex
from fastreg._simd.interface cimport RowSelection


cdef struct Timeline:
    # The time at each position. At most one pointer is set; with neither, the time is the position.
    const int64_t* ticks
    const double* values


cdef struct WindowConfig:
    const int64_t* order  # GroupIndex.order
    const int64_t* starts  # the first position of each window, or NULL if windows have `window_length` rows
    Py_ssize_t window_length, min_rows
    Py_ssize_t max_run_windows, max_chunk_windows
    bint use_woodbury  # factorise once per chunk, and leave PENDING any window that exceeds the error bound


cdef struct WindowRange:
    # The windows that end at positions `start` to `stop - 1`, in a group whose first position is `group_start`.
    Py_ssize_t group_start, start, stop


cdef inline Py_ssize_t get_window_start(const WindowConfig* config, WindowRange window_range,
                                        Py_ssize_t last_position) noexcept nogil:
    if config.starts:
        return config.starts[last_position]
    return max(window_range.group_start, last_position + 1 - config.window_length)


cdef inline Py_ssize_t get_row_index(const WindowConfig* config, Py_ssize_t position) noexcept nogil:
    return config.order[position] if config.order else position


cdef inline RowSelection select_positions(const WindowConfig* config, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    return RowSelection(start, stop - start, config.order)


cdef inline double get_elapsed_time(Timeline timeline, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    """Ticks are subtracted as unsigned integers, which is exact and cannot overflow for first <= last."""
    if timeline.ticks:
        return <double>(<uint64_t>timeline.ticks[last] - <uint64_t>timeline.ticks[first])
    return timeline.values[last] - timeline.values[first] if timeline.values else <double>(last - first)


cdef inline Py_ssize_t find_first_recent(Timeline timeline, Py_ssize_t low, Py_ssize_t position,
                                         double max_age) noexcept nogil:
    """Return the first position from `low` whose time is at most `max_age` before that of `position`."""
    cdef Py_ssize_t high = position, middle
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if get_elapsed_time(timeline, middle, position) > max_age else (low, middle)
    return low


cdef class WindowBounds:
    cdef readonly GroupIndex group_index
    cdef readonly double halflife  # in the units of `timeline`, or 0 without decay
    cdef Timeline timeline
    cdef WindowConfig config  # only `order`, `starts` and `window_length` are set
    cdef list owned_arrays
    cdef int read_times(self, object times, object duration, object context) except -1
    cdef Py_ssize_t estimate_typical_length(self) except -1
