# The kernels for absorbed fixed effects. Each lane is one column, so a level is a few vectors.

from fastreg._simd.fixed_effects_interface cimport (
    LEVEL_PREFETCH_DISTANCE, FixedEffectKernels, GroupSweep, GroupedRows, LaplacianFactor, TileLevels,
)


cdef inline void prefetch_levels(TileLevels levels, const double* values, Py_ssize_t row) noexcept nogil:
    cdef const Py_ssize_t* offsets = levels.offsets + row + LEVEL_PREFETCH_DISTANCE
    cdef Py_ssize_t j
    cdef int k
    for k in range(LANES):
        prefetch(values + offsets[k] + levels.width - 1)
    for j from 0 <= j < levels.width by PAD:
        for k in range(LANES):
            prefetch(values + offsets[k] + j)


cdef void subtract_effects(Columns x, TileLevels levels, const double* effects) noexcept nogil:
    cdef vec totals[PAD]
    cdef const Py_ssize_t* offsets
    cdef double* address
    cdef Py_ssize_t i, j, _factor
    cdef int k
    for i from 0 <= i < x.n_rows by LANES:
        prefetch_levels(levels, effects, i)
        for j from 0 <= j < levels.width by LANES:
            offsets = levels.offsets + i
            for k in range(LANES):
                totals[k] = load(effects + j + offsets[k])
            for _factor in range(1, levels.n_factors):
                offsets += levels.stride
                for k in range(LANES):
                    totals[k] = totals[k] + load(effects + j + offsets[k])
            transpose_vectors(totals)
            for k in range(LANES):
                address = x.data + (j + k) * x.stride + i
                store(address, load(address) - totals[k])


cdef void subtract_double_double_effects(Columns x, TileLevels levels, const double* effects) noexcept nogil:
    cdef vec high[PAD]
    cdef vec low[PAD]
    cdef DoubleDouble total
    cdef const double* effect
    cdef double* address
    cdef Py_ssize_t i, j, factor
    cdef int k
    for i from 0 <= i < x.n_rows by LANES:
        prefetch_levels(levels, effects, i)
        prefetch_levels(levels, effects + levels.width, i)
        for j from 0 <= j < levels.width by LANES:
            for k in range(LANES):
                effect = effects + j + levels.offsets[i + k]
                total = double_double(load(effect), load(effect + levels.width))
                for factor in range(1, levels.n_factors):
                    effect = effects + j + levels.offsets[factor * levels.stride + i + k]
                    total = dd_add(total, double_double(load(effect), load(effect + levels.width)))
                high[k] = -total.high
                low[k] = -total.low
            transpose_vectors(high)
            transpose_vectors(low)
            for k in range(LANES):
                address = x.data + (j + k) * x.stride + i
                dd_accumulate(address, address + x.low_offset, double_double(high[k], low[k]))


cdef inline void add_level_sums_as(bint use_double_double, Columns x, const double* weight, TileLevels levels,
                                   double* sums, double* squares) noexcept nogil:
    cdef vec high[PAD]
    cdef vec low[PAD]
    cdef vec square, row_weight
    cdef DoubleDouble product
    cdef double* total
    cdef Py_ssize_t i, j, factor
    cdef int k
    for i from 0 <= i < x.n_rows by LANES:
        prefetch_levels(levels, sums, i)
        for j from 0 <= j < levels.width by LANES:
            for k in range(LANES):
                high[k] = load(x.data + (j + k) * x.stride + i)
            transpose_vectors(high)
            if use_double_double:
                for k in range(LANES):
                    low[k] = load(x.data + x.low_offset + (j + k) * x.stride + i)
                transpose_vectors(low)
            square = splat(0)
            for k in range(LANES):
                row_weight = splat(weight[i + k])
                square = fma(row_weight * high[k], high[k], square)
                if use_double_double:
                    product = dd_multiply(double_double(row_weight, splat(0)), double_double(high[k], low[k]))
                    low[k] = product.low
                high[k] = row_weight * high[k]
            store(squares + j, load(squares + j) + square)
            for factor in range(levels.n_factors):
                for k in range(LANES):
                    total = sums + j + levels.offsets[factor * levels.stride + i + k]
                    if use_double_double:
                        dd_accumulate(total, total + levels.width, double_double(high[k], low[k]))
                    else:
                        store(total, load(total) + high[k])


cdef void add_level_sums(Columns x, const double* weight, TileLevels levels, double* sums,
                         double* squares) noexcept nogil:
    if x.low_offset:
        add_level_sums_as(True, x, weight, levels, sums, squares)
    else:
        add_level_sums_as(False, x, weight, levels, sums, squares)


cdef void add_scores(Columns x, const double* scores, const Py_ssize_t* offsets, Py_ssize_t width,
                     double* sums) noexcept nogil:
    cdef TileLevels levels = TileLevels(offsets, 1, 0, width)
    cdef vec products[PAD]
    cdef double* total
    cdef Py_ssize_t i, j
    cdef int k
    for i from 0 <= i < x.n_rows by LANES:
        if i + LEVEL_PREFETCH_DISTANCE < x.n_rows:
            prefetch_levels(levels, sums, i)
        for j from 0 <= j < width by LANES:
            for k in range(LANES):
                products[k] = splat(0)
                if j + k < x.n_columns:
                    products[k] = load(scores + i) * load(x.data + (j + k) * x.stride + i)
            transpose_vectors(products)
            for k in range(LANES):
                total = sums + offsets[i + k] + j
                store(total, load(total) + products[k])


cdef inline vec sum_row_effects(const double* effects, const int* levels, Py_ssize_t n_secondary) noexcept nogil:
    cdef vec total = load(effects + <Py_ssize_t>levels[0] * LANES)
    cdef Py_ssize_t factor
    for factor in range(1, n_secondary):
        total = total + load(effects + <Py_ssize_t>levels[factor] * LANES)
    return total


cdef inline void sweep_groups_as(Py_ssize_t n_secondary, bint is_weighted, GroupedRows rows,
                                 GroupSweep sweep) noexcept nogil:
    cdef vec explained = splat(0), group_sum, total, primary_effect, value
    cdef const int* levels
    cdef double* address
    cdef Py_ssize_t end_row = rows.group_start[sweep.end_group], group, start, stop, level, i, factor
    for group in range(sweep.first_group, sweep.end_group):
        start, stop = rows.group_start[group], rows.group_start[group + 1]
        group_sum = load(sweep.sums + group * sweep.sums_stride) if sweep.sums else splat(0)
        total = splat(0)
        for i in range(start, stop):
            value = sum_row_effects(sweep.effects, rows.levels + i * n_secondary, n_secondary)
            if i + LEVEL_PREFETCH_DISTANCE < end_row:
                level = rows.levels[(i + LEVEL_PREFETCH_DISTANCE) * n_secondary]
                prefetch(sweep.effects + level * LANES)
                prefetch(sweep.fitted_sums + level * LANES)
            total = fma(splat(rows.weights[i]), value, total) if is_weighted else total + value
        primary_effect = (group_sum - total) * splat(rows.inverse_group_weights[group])
        explained = fma(primary_effect, group_sum, explained)
        if not sweep.fitted_sums:
            store(sweep.sums + group * sweep.sums_stride, primary_effect)
            continue
        for i in range(start, stop):
            levels = rows.levels + i * n_secondary
            value = sum_row_effects(sweep.effects, levels, n_secondary) + primary_effect
            if is_weighted:
                value = value * splat(rows.weights[i])
            for factor in range(n_secondary):
                address = sweep.fitted_sums + <Py_ssize_t>levels[factor] * LANES
                store(address, load(address) + value)
    if sweep.explained:
        store(sweep.explained, explained)


cdef inline void dispatch_sweep(Py_ssize_t n_secondary, const GroupedRows* rows,
                                const GroupSweep* sweep) noexcept nogil:
    if rows.weights:
        sweep_groups_as(n_secondary, True, rows[0], sweep[0])
    else:
        sweep_groups_as(n_secondary, False, rows[0], sweep[0])


cdef void sweep_groups(const GroupedRows* rows, const GroupSweep* sweep) noexcept nogil:
    if rows.n_secondary == 1:
        dispatch_sweep(1, rows, sweep)
    elif rows.n_secondary == 2:
        dispatch_sweep(2, rows, sweep)
    else:
        dispatch_sweep(rows.n_secondary, rows, sweep)


cdef void combine_panels(double* y, const double* a, const double* x, const double* b, Py_ssize_t n) noexcept nogil:
    cdef vec y_factor = load(a), x_factor = load(b)
    cdef Py_ssize_t i
    for i from 0 <= i < n * LANES by LANES:
        store(y + i, fma(x_factor, load(x + i), y_factor * load(y + i)))


cdef void dot_panels(const double* x, const double* y, Py_ssize_t n, double* dots) noexcept nogil:
    cdef vec even = splat(0), odd = splat(0)
    cdef Py_ssize_t i
    for i from 0 <= i < n * LANES by LANES:
        even, odd = odd, fma(load(x + i), load(y + i), even)
    store(dots, even + odd)


cdef void scale_levels(const double* x, const double* scales, Py_ssize_t n, double* out) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(n):
        store(out + i * LANES, splat(scales[i]) * load(x + i * LANES))


cdef void multiply_laplacian(const double* edge_weights, const double* x, Py_ssize_t n, double* out) noexcept nogil:
    cdef vec total, center
    cdef Py_ssize_t i, j
    for i in range(n):
        total, center = load(out + i * LANES), load(x + i * LANES)
        for j in range(n):
            total = fma(splat(edge_weights[i * n + j]), center - load(x + j * LANES), total)
        store(out + i * LANES, total)


cdef void solve_laplacian(const LaplacianFactor* laplacian_factor, double* x) noexcept nogil:
    cdef LaplacianFactor factor = laplacian_factor[0]
    cdef vec value
    cdef double* address
    cdef Py_ssize_t step, entry
    for step in range(factor.n_steps):
        value = load(x + <Py_ssize_t>factor.nodes[step] * LANES)
        for entry in range(factor.column_start[step], factor.column_start[step + 1]):
            address = x + <Py_ssize_t>factor.neighbors[entry] * LANES
            store(address, fma(splat(factor.fractions[entry]), value, load(address)))
    for step in range(factor.n_steps - 1, -1, -1):
        address = x + <Py_ssize_t>factor.nodes[step] * LANES
        value = splat(factor.inverse_pivots[step]) * load(address)
        for entry in range(factor.column_start[step], factor.column_start[step + 1]):
            value = fma(splat(factor.fractions[entry]), load(x + <Py_ssize_t>factor.neighbors[entry] * LANES), value)
        store(address, value)


cdef FixedEffectKernels fixed_effect_table
fixed_effect_table.subtract_effects = subtract_effects
fixed_effect_table.subtract_double_double_effects = subtract_double_double_effects
fixed_effect_table.add_level_sums = add_level_sums
fixed_effect_table.add_scores = add_scores
fixed_effect_table.sweep_groups = sweep_groups
fixed_effect_table.combine_panels = combine_panels
fixed_effect_table.dot_panels = dot_panels
fixed_effect_table.scale_levels = scale_levels
fixed_effect_table.multiply_laplacian = multiply_laplacian
fixed_effect_table.solve_laplacian = solve_laplacian

fixed_effect_kernels = PyCapsule_New(&fixed_effect_table, "fastreg.fixed_effect_kernels", NULL)
