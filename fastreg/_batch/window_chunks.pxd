# The split of a run of windows into chunks, which window_solver.pyx defines.

from fastreg._batch.window_bounds cimport WindowConfig, WindowRange

cdef enum:
    MAX_CHUNK_WINDOWS = 64  # a chunk stores a matrix for each window, and sums this many rows in float64
    MAX_LEAVING_ROWS = 96  # `count_max_leaving_rows` of such a chunk


cdef inline Py_ssize_t count_max_leaving_rows(const WindowConfig* config) noexcept nogil:
    """Windows of a duration lose as many rows as they gain only on average, so their chunks have a margin."""
    return config.max_chunk_windows * 3 // 2 if config.starts and not config.use_woodbury else config.max_chunk_windows


cdef inline Py_ssize_t split_run(const WindowConfig* config, WindowRange run, Py_ssize_t max_chunks,
                                 Py_ssize_t* chunk_starts) noexcept nogil:
    """Write the first position of each chunk and the end of the last, and return the number of chunks.

    They cover only the start of `run` if it needs more than `max_chunks`. Lanes advance together, so chunks are as
    equal as possible between the positions at which many rows leave at once.
    """
    cdef Py_ssize_t max_windows = config.max_chunk_windows, max_leaving_rows = count_max_leaving_rows(config)
    cdef Py_ssize_t n_chunks = 0, start = run.start, segment_stop = run.start, stop, n_steps
    while start < run.stop and n_chunks < max_chunks:
        if start == segment_stop:
            segment_stop = start + 1 if config.starts else run.stop
            while (segment_stop < run.stop
                   and config.starts[segment_stop] - config.starts[segment_stop - 1] <= (max_windows + 1) // 2):
                segment_stop += 1
        if config.starts and config.use_woodbury:
            # One row at most leaves in a step of a Woodbury update.
            stop, n_steps = start + 1, 1
            while stop < segment_stop:
                n_steps += max(config.starts[stop] - config.starts[stop - 1], 1)
                if n_steps > max_windows:
                    break
                stop += 1
        else:
            stop = start + (segment_stop - start) // ((segment_stop - start + max_windows - 1) // max_windows)
            while config.starts and config.starts[stop - 1] - config.starts[start] > max_leaving_rows:
                stop -= 1
        chunk_starts[n_chunks] = start
        n_chunks += 1
        start = stop
    chunk_starts[n_chunks] = start
    return n_chunks
