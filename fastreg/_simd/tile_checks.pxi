# Checks and adjusts a packed tile before it is reduced.

cdef void recover_low_parts(Columns x, const double* shift) noexcept nogil:
    cdef double* column
    cdef DoubleDouble exact
    cdef Py_ssize_t i, j
    for j in range(x.n_columns):
        column = x.data + j * x.stride
        for i from 0 <= i < x.n_rows by LANES:
            exact = two_sum(load(column + x.low_offset + i), splat(-shift[j]))
            # The high parts differ in inactive rows, and where `pack_block` shifted an integer too wide for a double.
            store(column + x.low_offset + i, where(equal(exact.high, load(column + i)), exact.low, splat(0)))


cdef void subtract_offset(Columns y, const double* offset, const double* ones, const double* shift) noexcept nogil:
    cdef double* column
    cdef DoubleDouble exact
    cdef Py_ssize_t i, j
    for j in range(y.n_columns):
        column = y.data + j * y.stride
        for i from 0 <= i < y.n_rows by LANES:
            exact = two_sum(load(column + i), -load(offset + i))
            exact = renormalize(dd_add(exact, double_double(load(ones + i) * splat(-shift[j]), splat(0))))
            store(column + i, exact.high)
            if y.low_offset:
                store(column + y.low_offset + i, exact.low)


cdef void zero_inactive_rows(Columns x, const double* weight) noexcept nogil:
    cdef double* address
    cdef bits active
    cdef Py_ssize_t i, j
    for i from 0 <= i < x.n_rows by LANES:
        active = is_positive(load(weight + i))
        if any_set(~active):
            for j in range(x.n_columns):
                address = x.data + j * x.stride + i
                store(address, where(active, load(address), splat(0)))


cdef bint find_non_finite(Columns x, double* row_flags) noexcept nogil:
    cdef vec zero = splat(0)
    cdef bits found = less(zero, zero)
    cdef vec total[PAD]
    cdef Py_ssize_t i, j
    cdef int k
    for i from 0 <= i < x.n_rows by PAD:
        for k in range(PAD // LANES):
            total[k] = zero
        for j in range(x.n_columns):
            for k in range(PAD // LANES):
                total[k] = fma(zero, load(x.data + j * x.stride + i + k * LANES), total[k])
        for k in range(PAD // LANES):
            store(row_flags + i + k * LANES, total[k])
            found |= ~equal(total[k], zero)
    return any_set(found)


cdef Py_ssize_t count_active_rows(const double* weight, Py_ssize_t n) noexcept nogil:
    cdef bits valid = equal(splat(0), splat(0)), n_active = ~valid
    cdef Py_ssize_t i
    for i from 0 <= i < n by LANES:
        valid &= ~less(load(weight + i), splat(0)) & less(load(weight + i), splat(INFINITY))
        n_active -= is_positive(load(weight + i))  # a set lane is -1
    if any_set(~valid):
        return -1
    return <Py_ssize_t>lane_sum(from_integers(n_active, 0))


cdef void measure_columns(Columns x, double* extent, double* fraction) noexcept nogil:
    cdef const double* column
    cdef vec max_magnitude[PAD]
    cdef vec max_fraction
    cdef Py_ssize_t i, j
    cdef int k
    for j in range(x.n_columns):
        column = x.data + j * x.stride
        if extent:
            for k in range(PAD // LANES):
                max_magnitude[k] = splat(0)
            for i from 0 <= i < x.n_rows by PAD:
                for k in range(PAD // LANES):
                    max_magnitude[k] = vmax(vabs(load(column + i + k * LANES)), max_magnitude[k])
            for k in range(1, PAD // LANES):
                max_magnitude[0] = vmax(max_magnitude[k], max_magnitude[0])
            # The maximum rarely increases, so test all lanes at once before the scalar loop.
            if any_set(less(splat(extent[j]), max_magnitude[0])):
                update_maximum(extent + j, max_magnitude[0])
        if fraction:
            max_fraction = splat(0)
            for i from 0 <= i < x.n_rows by LANES:
                max_fraction = vmax(vabs(load(column + i) - vround(load(column + i))), max_fraction)
            update_maximum(fraction + j, max_fraction)
