# The multinomial likelihood. Each class is a column, and each vector lane holds one row.

cdef double softmax(Columns eta, const double* label, const double* weight) noexcept nogil:
    cdef vec deviance = splat(0), max_eta, total, label_eta, value, w
    cdef double* address
    cdef Py_ssize_t i, c
    for i from 0 <= i < eta.n_rows by LANES:
        max_eta = load(eta.data + i)
        for c in range(1, eta.n_columns):
            max_eta = vmax(max_eta, load(eta.data + c * eta.stride + i))
        total = label_eta = splat(0)
        for c in range(eta.n_columns):
            address = eta.data + c * eta.stride + i
            value = load(address) - max_eta
            if label:
                label_eta = where(equal(load(label + i), splat(c)), value, label_eta)
            value = vexp(value)
            total = total + value
            store(address, value)
        if label:
            w = load(weight + i)
            deviance = fma(w + w, vlog(total) - label_eta, deviance)
        total = splat(1) / total
        for c in range(eta.n_columns):
            address = eta.data + c * eta.stride + i
            store(address, load(address) * total)
    return lane_sum(deviance)


cdef void apply_softmax_hessian(Columns direction, Columns probability, const double* weight) noexcept nogil:
    cdef vec mean, w
    cdef double* address
    cdef Py_ssize_t i, c
    for i from 0 <= i < direction.n_rows by LANES:
        mean = splat(0)
        w = load(weight + i)
        for c in range(direction.n_columns):
            mean = fma(load(probability.data + c * probability.stride + i),
                       load(direction.data + c * direction.stride + i), mean)
        for c in range(direction.n_columns):
            address = direction.data + c * direction.stride + i
            store(address, w * load(probability.data + c * probability.stride + i) * (load(address) - mean))
