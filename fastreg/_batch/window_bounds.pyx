"""Order the times of the rows by group, validate them, and find the first row of each window of a duration."""

cimport cython

from fastreg._engine.arena cimport get_pointer
from fastreg._engine.thread_pool cimport ExecutionContext

import numpy as np

cdef enum:
    SLICE_POSITIONS = 1 << 15  # amortises the binary searches with which a task starts
    CYCLES_PER_POSITION = 20
    N_LENGTH_SAMPLES = 63  # enough for a median that only chooses between solvers


cdef struct TimeTaskData:
    const int64_t* group_starts
    const int64_t* order
    Py_ssize_t n_groups
    const int64_t* row_times  # the bits of the times, in the order of the rows
    int64_t* gathered_times
    Timeline timeline
    uint64_t duration_ticks
    double duration
    int64_t* window_starts  # NULL if only the order is checked
    int64_t* first_decreases  # for each slice, the first position whose time decreases, or 0


cdef Py_ssize_t find_group(const int64_t* group_starts, Py_ssize_t n_groups, Py_ssize_t position) noexcept nogil:
    cdef Py_ssize_t low = 0, high = n_groups - 1, middle
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if group_starts[middle + 1] <= position else (low, middle)
    return low


cdef void gather_times(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    cdef const TimeTaskData* data = <const TimeTaskData*>task_data
    cdef Py_ssize_t position
    for position in range(task * SLICE_POSITIONS, min((task + 1) * SLICE_POSITIONS, data.group_starts[data.n_groups])):
        data.gathered_times[position] = data.row_times[data.order[position]]


cdef inline bint has_expired(const TimeTaskData* data, bint has_ticks, Py_ssize_t first,
                             Py_ssize_t last) noexcept nogil:
    if has_ticks:
        return <uint64_t>data.timeline.ticks[last] - <uint64_t>data.timeline.ticks[first] >= data.duration_ticks
    return data.timeline.values[last] - data.timeline.values[first] >= data.duration


cdef inline void find_window_starts(TimeTaskData data, bint has_ticks, WindowRange windows) noexcept nogil:
    """The duration is positive, so no start passes its window's last position, even if the times decrease."""
    cdef Py_ssize_t start = windows.group_start, high = windows.start, middle, position
    while start < high:
        middle = (start + high) // 2
        start, high = (middle + 1, high) if has_expired(&data, has_ticks, middle, windows.start) else (start, middle)
    for position in range(windows.start, windows.stop):
        while has_expired(&data, has_ticks, start, position):
            start += 1
        data.window_starts[position] = start


cdef void scan_times(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    cdef const TimeTaskData* data = <const TimeTaskData*>task_data
    cdef const int64_t* ticks = data.timeline.ticks
    cdef const double* values = data.timeline.values
    cdef WindowRange windows = WindowRange(0, 0, task * SLICE_POSITIONS)
    cdef Py_ssize_t slice_stop = min(windows.stop + SLICE_POSITIONS, data.group_starts[data.n_groups]), position
    cdef Py_ssize_t group = find_group(data.group_starts, data.n_groups, windows.stop)
    while windows.stop < slice_stop:
        windows = WindowRange(data.group_starts[group], windows.stop, min(data.group_starts[group + 1], slice_stop))
        for position in range(max(windows.start, windows.group_start + 1), windows.stop):
            if ticks[position] < ticks[position - 1] if ticks else values[position] < values[position - 1]:
                data.first_decreases[task] = position
                return
        if data.window_starts and ticks:
            find_window_starts(data[0], True, windows)
        elif data.window_starts:
            find_window_starts(data[0], False, windows)
        group += 1


@cython.final
cdef class WindowBounds:
    """Windows of `length` rows, of the duration `length` if there are `times`, or expanding if it is None.

    `times` is None or an int64 or float64 array that is finite in every row of a group. `length` and `halflife` are
    in its units. Raises ValueError if the times decrease within a group.
    """

    def __cinit__(self, GroupIndex group_index not None, times, length, double halflife,
                  ExecutionContext context not None):
        if not halflife >= 0 or (length is not None and (halflife or not length > 0)):
            raise ValueError(f"expected a positive length or halflife, but not both; got {length} and {halflife}")
        self.group_index = group_index
        self.halflife = halflife
        self.owned_arrays = []
        self.config.order = group_index.order
        self.config.window_length = group_index.n_rows + 1
        if times is not None:
            self.read_times(np.require(times, requirements=["C", "A"]), length, context)
        elif length is not None:
            self.config.window_length = min(length, group_index.n_rows + 1)

    cdef int read_times(self, object times, object duration, object context) except -1:
        cdef GroupIndex index = self.group_index
        if times.shape != (index.n_rows,) or times.dtype not in (np.int64, np.float64):
            raise ValueError(f"times must be {index.n_rows} int64 or float64 values; got {times.shape} {times.dtype}")
        cdef ExecutionContext executor = context
        cdef Py_ssize_t n_tasks = (index.starts[index.n_groups] + SLICE_POSITIONS - 1) // SLICE_POSITIONS
        cdef int n_workers = min(executor.choose_worker_count(CYCLES_PER_POSITION * index.n_rows), max(n_tasks, 1))
        first_decreases, ordered_times = np.zeros(n_tasks, np.int64), np.empty_like(times) if index.order else times
        self.owned_arrays.append(ordered_times)
        if times.dtype == np.int64:
            self.timeline.ticks = <int64_t*>get_pointer(ordered_times)
        else:
            self.timeline.values = get_pointer(ordered_times)
        cdef TimeTaskData data = TimeTaskData(
            index.starts, index.order, index.n_groups, <int64_t*>get_pointer(times),
            <int64_t*>get_pointer(ordered_times), self.timeline, 0, 0, NULL, <int64_t*>get_pointer(first_decreases),
        )
        if duration is not None and (self.timeline.values != NULL or duration < 2**64):
            data.duration = duration
            data.duration_ticks = duration if self.timeline.ticks != NULL else 0
            self.owned_arrays.append(np.empty(index.n_rows, np.int64))
            self.config.starts = data.window_starts = <int64_t*>get_pointer(self.owned_arrays[1])
        with nogil:
            if index.order:
                executor.run_tasks(gather_times, &data, n_tasks, n_workers)
            executor.run_tasks(scan_times, &data, n_tasks, n_workers)
        executor.check_status()
        if first_decreases.any():
            position = first_decreases[first_decreases.nonzero()[0][0]]
            raise ValueError(
                f"time decreases from row {get_row_index(&self.config, position - 1)} to row "
                f"{get_row_index(&self.config, position)}{' of the same group' if index.n_groups > 1 else ''}; "
                "sort the rows by time"
            )
        return 0

    cdef Py_ssize_t estimate_typical_length(self) except -1:
        """Return the median number of rows in a window or, with decay, in one half-life."""
        cdef const int64_t* group_starts = self.group_index.starts
        cdef Py_ssize_t n_groups = self.group_index.n_groups, n_positions = group_starts[n_groups], position, start, i
        if not (n_positions and (self.config.starts or self.halflife)):
            return self.config.window_length
        lengths = []
        for i in range(N_LENGTH_SAMPLES):
            position = (2 * i + 1) * n_positions // (2 * N_LENGTH_SAMPLES)
            start = self.config.starts[position] if self.config.starts else find_first_recent(
                self.timeline, group_starts[find_group(group_starts, n_groups, position)], position, self.halflife
            )
            lengths.append(position + 1 - start)
        return sorted(lengths)[N_LENGTH_SAMPLES // 2]

    def iterate_windows(self, const unsigned char[::1] is_selected):
        """Yield (row, start, stop) for the window at each selected row, where [start, stop) are its positions."""
        cdef GroupIndex index = self.group_index
        cdef Py_ssize_t group, position, row
        if len(is_selected) != index.n_rows:
            raise ValueError(f"expected len(is_selected)={index.n_rows}, got {len(is_selected)}")
        for group in range(index.n_groups):
            for position in range(index.starts[group], index.starts[group + 1]):
                row = get_row_index(&self.config, position)
                if is_selected[row]:
                    yield (row, get_window_start(&self.config, WindowRange(index.starts[group], 0, 0), position),
                           position + 1)

    def list_recent_rows(self, Py_ssize_t start, Py_ssize_t stop, const unsigned char[::1] is_active, double max_age):
        """Return (first, rows, ages) for the positions from `first` to the last active one in [start, stop).

        Ages are in half-lives before that last position, and at most `max_age`.
        """
        cdef GroupIndex index = self.group_index
        cdef Py_ssize_t last = stop - 1, position
        if not 0 <= start < stop <= index.starts[index.n_groups] or len(is_active) != index.n_rows:
            raise IndexError(f"start={start}, stop={stop} or len(is_active)={len(is_active)} is out of range")
        while last > start and not is_active[get_row_index(&self.config, last)]:
            last -= 1
        start = find_first_recent(self.timeline, start, last, max_age * self.halflife)
        rows, ages = np.empty(last + 1 - start, np.int64), np.empty(last + 1 - start)
        cdef int64_t* row_output = <int64_t*>get_pointer(rows)
        cdef double* age_output = get_pointer(ages)
        for position in range(start, last + 1):
            row_output[position - start] = get_row_index(&self.config, position)
            age_output[position - start] = get_elapsed_time(self.timeline, position, last) / self.halflife
        return start, rows, ages
