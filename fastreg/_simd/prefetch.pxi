# Prefetches the next tile's memory one cache line at a time, from inside the loops that process the current tile.
#
# A CPU drops prefetches that are issued in bursts. So each loop declares its length in steps of about six cycles, with
# one prefetch each, and the step count of one tile sets `bytes_per_step` for the next.

cdef struct PrefetchCursor:
    const char* address
    Py_ssize_t bytes_per_step


cdef void advance_stream(PrefetchState* state) noexcept nogil:
    """Switch to the next stream that has rows left to prefetch, in round-robin order.

    Each stream resumes at its own cursor, so memory that a loop prefetched past `end` is not prefetched again. When all
    are finished, `state.cursor` points at `state` itself and does not advance.
    """
    cdef PrefetchStream* stream = &state.streams[state.current_stream]
    if state.cursor != <const char*>state:
        stream.cursor = state.cursor
    while state.n_unfinished:
        state.n_unfinished -= 1
        state.current_stream = state.current_stream + 1 if state.current_stream + 1 < state.n_streams else 0
        stream = &state.streams[state.current_stream]
        state.cursor = max(stream.cursor, stream.base + state.first_row * stream.row_bytes)
        state.end = stream.base + state.end_row * stream.row_bytes
        if state.cursor < state.end:
            return
    state.bytes_per_step = 0
    state.cursor = <const char*>state
    state.end = state.cursor + 1


cdef inline PrefetchCursor reserve_prefetch_range(PrefetchState* state, Py_ssize_t n_steps,
                                                  const void* idle_address) noexcept nogil:
    """Reserve the memory that a loop of `n_steps` steps prefetches. If `state` is NULL, stay at `idle_address`."""
    if not state:
        return PrefetchCursor(<const char*>idle_address, 0)
    if state.cursor >= state.end:
        advance_stream(state)
    cdef PrefetchCursor cursor = PrefetchCursor(state.cursor, state.bytes_per_step)
    state.n_steps += n_steps
    state.cursor += n_steps * state.bytes_per_step
    return cursor


cdef inline void prefetch_next_line(PrefetchCursor* cursor) noexcept nogil:
    prefetch(cursor.address)
    cursor.address += cursor.bytes_per_step
