"""Choose the shift of each column: an approximate median of a few rows."""

from libc.math cimport isfinite
from libc.stdint cimport int64_t

from fastreg._engine.tile cimport DENSE, LoadOptions, TableView, load_tile

cdef enum:
    FIRST_BATCH_ROWS = 8  # usually enough to contain an active row, and cheaper to load than a whole tile


cdef inline void copy_row(const Tile* tile, const ColumnLayout* layout, Py_ssize_t i, bint subtract_offset,
                          double* sample) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(layout.n_dense):
        sample[j] = tile.x.data[j * tile.x.stride + i]
    if subtract_offset and tile.offset:
        for j in range(layout.n_dense - layout.view.n_targets, layout.n_dense):
            sample[j] -= tile.offset[i]


cdef Py_ssize_t sample_rows(Tile* tile, const ColumnLayout* layout, RowSelection rows, bint subtract_offset,
                            double* samples) noexcept nogil:
    """Copy to `samples` one active row from each ninth of `rows` that has one, and return their count."""
    cdef LoadOptions unshifted = LoadOptions(NULL, True, False, False)
    cdef int64_t row_indices[N_SAMPLES]
    cdef Py_ssize_t n_sampled = 0, k, i, start, stop, batch_rows
    if layout.tile_rows >= N_SAMPLES and rows.n_rows >= N_SAMPLES:
        for k in range(N_SAMPLES):
            row_indices[k] = rows.start + (2 * k + 1) * rows.n_rows // (2 * N_SAMPLES)
            if rows.order:
                row_indices[k] = rows.order[row_indices[k]]
        load_tile(tile, layout, RowSelection(0, N_SAMPLES, &row_indices[0]), unshifted)
        if tile.n_active == N_SAMPLES:
            for k in range(N_SAMPLES):
                copy_row(tile, layout, k, subtract_offset, samples + k * layout.n_dense)
            return N_SAMPLES
    for k in range(N_SAMPLES):
        start = rows.start + k * rows.n_rows // N_SAMPLES
        stop = rows.start + (k + 1) * rows.n_rows // N_SAMPLES
        batch_rows = FIRST_BATCH_ROWS
        while start < stop:
            load_tile(tile, layout, RowSelection(start, min(batch_rows, stop - start), rows.order), unshifted)
            if tile.n_active:
                i = 0
                while tile.x.data[i] == 0:
                    i += 1
                copy_row(tile, layout, i, subtract_offset, samples + n_sampled * layout.n_dense)
                n_sampled += 1
                break
            start += batch_rows
            batch_rows = layout.tile_rows
    return n_sampled


cdef void choose_center(Tile* tile, const ColumnLayout* layout, RowSelection rows, bint subtract_offset,
                        double* samples, double* center) noexcept nogil:
    """Set `center` to Tukey's ninther, which is robust to outliers and exact for a constant column."""
    cdef const TableView* view = layout.view
    cdef Py_ssize_t n_sampled = sample_rows(tile, layout, rows, subtract_offset, samples), i, j, k
    cdef const double* sample[N_SAMPLES]
    cdef double value
    for j in range(1 + view.width + view.n_targets):
        center[j] = 0
    if not n_sampled:
        return
    for k in range(N_SAMPLES):
        sample[k] = samples + k * n_sampled // N_SAMPLES * layout.n_dense
    for i in range(view.n_parts):
        if view.parts[i].kind != DENSE:
            continue
        for j in range(layout.part_column[i], layout.part_column[i] + view.parts[i].width):
            value = median_of_three(median_of_three(sample[0][j], sample[3][j], sample[6][j]),
                                    median_of_three(sample[1][j], sample[4][j], sample[7][j]),
                                    median_of_three(sample[2][j], sample[5][j], sample[8][j]))
            center[layout.position[j]] = value if isfinite(value) else 0
