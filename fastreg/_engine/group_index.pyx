"""Order rows by group with a stable counting sort."""

cimport cython

from fastreg._engine.arena cimport get_pointer
from fastreg._engine.table_source cimport TableSource
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.tile cimport DENSE, ChunkedArray
from fastreg._simd.interface cimport StridedBlock

import numpy as np

cdef extern from "simd.h" nogil:
    void prefetch(const void*)

cdef enum:
    MAX_PREFETCHED_VALUES = 4096  # few enough to stay in cache until they are used
    MAX_SLICES = 16
    SORT_CYCLES_PER_ROW = 8
    CURSOR_PADDING = 32  # unused counters between slices, which prevent false sharing
    MIN_SLICE_ROWS_PER_GROUP = 4  # with fewer, a slice's counters cost more than its rows
    CACHE_LINE = 64


cdef struct CountingSort:
    const Py_ssize_t* codes
    Py_ssize_t n_rows, n_groups, n_slices, ld
    int64_t* cursors  # one row per slice: first its count of each group, then its next output position
    int64_t* order
    bint is_shuffled, has_invalid_code


cdef void count_slice(void* task_data, Py_ssize_t slice_index, int worker) noexcept nogil:
    cdef CountingSort* sort = <CountingSort*>task_data
    cdef const Py_ssize_t* codes = sort.codes
    cdef int64_t* counts = sort.cursors + slice_index * sort.ld
    cdef Py_ssize_t first = slice_index * sort.n_rows // sort.n_slices, n_groups = sort.n_groups, row, code
    cdef Py_ssize_t previous = codes[first - 1] if first else 0
    cdef bint is_shuffled = False
    for row in range(first, (slice_index + 1) * sort.n_rows // sort.n_slices):
        code = codes[row]
        if not 0 <= code <= n_groups:
            sort.has_invalid_code = True
            return
        counts[code] += 1
        is_shuffled |= code < previous
        previous = code
    if is_shuffled:
        sort.is_shuffled = True


cdef void scatter_slice(void* task_data, Py_ssize_t slice_index, int worker) noexcept nogil:
    cdef const CountingSort* sort = <const CountingSort*>task_data
    cdef const Py_ssize_t* codes = sort.codes
    cdef int64_t* cursors = sort.cursors + slice_index * sort.ld
    cdef int64_t* order = sort.order
    cdef Py_ssize_t row, code, position
    for row in range(slice_index * sort.n_rows // sort.n_slices, (slice_index + 1) * sort.n_rows // sort.n_slices):
        code = codes[row]
        position = cursors[code]
        cursors[code] = position + 1
        order[position] = row


cdef void prefetch_array(ChunkedArray array, const int64_t* rows, Py_ssize_t n_rows) noexcept nogil:
    cdef const StridedBlock* block = array.blocks
    cdef const char* start
    cdef Py_ssize_t i, j, step, last
    if array.n_blocks != 1 or not block.n_columns:
        return
    step = max(CACHE_LINE // block.column_stride, 1) if block.column_stride > 0 else 1
    last = block.n_columns - 1
    for i in range(n_rows):
        start = block.data + rows[i] * block.row_stride
        for j from 0 <= j < last by step:
            prefetch(start + j * block.column_stride)
        prefetch(start + last * block.column_stride)


cdef void prefetch_rows(const TableView* view, RowSelection rows) noexcept nogil:
    """Prefetch non-contiguous `rows` together, so that their cache misses overlap."""
    if not rows.order:
        return
    cdef const int64_t* row_indices = rows.order + rows.start
    cdef Py_ssize_t n_rows = min(rows.n_rows, MAX_PREFETCHED_VALUES // (1 + view.width)), i
    for i in range(view.n_parts):
        prefetch_array(view.parts[i].values if view.parts[i].kind == DENSE else view.parts[i].codes, row_indices,
                       n_rows)
    prefetch_array(view.weights, row_indices, n_rows)
    prefetch_array(view.offset, row_indices, n_rows)


@cython.final
cdef class GroupIndex:
    """The rows of each group. If `codes` is None, all rows form one group. The code `n_groups` means no group."""

    def __cinit__(self, codes, Py_ssize_t n_groups, Py_ssize_t n_rows, ExecutionContext context not None):
        self.n_groups = n_groups
        self.n_rows = n_rows
        starts = np.empty(n_groups + 1, np.int64)
        cdef int64_t* start = <int64_t*>get_pointer(starts)
        self.owned_arrays = [starts]
        self.starts = start
        if codes is None:
            starts.fill(n_rows)
            start[0] = 0
            return
        codes = np.ascontiguousarray(codes, np.intp)
        if codes.shape != (n_rows,):
            raise ValueError(f"codes must have shape {(n_rows,)}, not {codes.shape}")
        cdef int n_slices = min(context.choose_worker_count(SORT_CYCLES_PER_ROW * n_rows), MAX_SLICES)
        n_slices = min(n_slices, 1 + n_rows // (MIN_SLICE_ROWS_PER_GROUP * n_groups + 1))
        cursors = np.zeros((n_slices, n_groups + CURSOR_PADDING), np.int64)
        cdef CountingSort sort = CountingSort(<const Py_ssize_t*>get_pointer(codes), n_rows, n_groups, n_slices,
                                              n_groups + CURSOR_PADDING, <int64_t*>get_pointer(cursors), NULL, False,
                                              False)
        cdef Py_ssize_t position = 0, group, i, n_slice_rows
        with nogil:
            context.run_tasks(count_slice, &sort, n_slices, n_slices)
            for group in range(n_groups + 1):
                start[group] = position
                for i in range(n_slices):
                    n_slice_rows = sort.cursors[i * sort.ld + group]
                    sort.cursors[i * sort.ld + group] = position
                    position += n_slice_rows
        context.check_status()
        if sort.has_invalid_code:
            raise ValueError(f"group codes must be from 0 to {n_groups}")
        if sort.is_shuffled:
            self.owned_arrays.append(np.empty(n_rows, np.int64))
            self.order = sort.order = <int64_t*>get_pointer(self.owned_arrays[1])
            with nogil:
                context.run_tasks(scatter_slice, &sort, n_slices, n_slices)
            context.check_status()

    @property
    def is_shuffled(self):
        return self.order != NULL

    def get_positions(self, Py_ssize_t group):
        """Return the first position of `group` in this index, and the position after its last."""
        if not 0 <= group < self.n_groups:
            raise IndexError(f"expected 0 <= group < {self.n_groups}, got group={group}")
        return self.starts[group], self.starts[group + 1]

    def select_positions(self, TableSource source not None, Py_ssize_t start, Py_ssize_t stop):
        """Restrict `source` to the rows at positions [start, stop). `source` must not outlive this index."""
        if not 0 <= start <= stop <= self.n_rows or source.table.view.n_rows != self.n_rows:
            raise IndexError(f"expected 0 <= start <= stop <= {self.n_rows} and a source of {self.n_rows} rows; "
                             f"got start={start}, stop={stop} and {source.table.view.n_rows} rows")
        source.select_rows(RowSelection(start, stop - start, self.order))
