# Genotype calls: two-bit packing, multiplication by table look-up, and masking of missing float64 calls.

cdef enum:
    WORD_BYTES = 8
    STAGING_BYTES = 2048  # bytes encoded at a time
    LOOKUP_VECTORS = 4  # accumulators of one variant


cdef inline uint64_t broadcast_call(uint64_t code) noexcept nogil:
    return code * <uint64_t>0x5555555555555555


cdef inline uint64_t decode_bed_word(uint64_t word) noexcept nogil:
    """.bed has 0 for two copies of the first allele, 1 for missing, 2 for one copy and 3 for none."""
    return (~word & broadcast_call(2)) | ((word ^ (word >> 1)) & broadcast_call(1))


cdef void encode_bed(const StridedBlock* block, RowSelection rows, PackedCalls out) noexcept nogil:
    cdef Py_ssize_t n_bytes = (rows.n_rows + 3) // 4, n_full_words = n_bytes // WORD_BYTES, i, j
    cdef const char* source
    cdef uint64_t word = 0
    for j in range(block.n_columns):
        source = block.data + j * block.column_stride + rows.start // 4
        for i in range(n_full_words):
            prefetch(source + 2 * block.column_stride + i * WORD_BYTES)
            memcpy(&word, source + i * WORD_BYTES, WORD_BYTES)
            out.data[i * out.stride + j] = decode_bed_word(word)
        if n_bytes % WORD_BYTES:
            word = broadcast_call(3)
            memcpy(&word, source + n_full_words * WORD_BYTES, n_bytes % WORD_BYTES)
            out.data[n_full_words * out.stride + j] = decode_bed_word(word)


cdef inline uint8_t find_max_count(const uint8_t* values, Py_ssize_t n, uint8_t missing) noexcept nogil:
    cdef uint8_t max_count = 0, value, called
    cdef Py_ssize_t i
    for i in range(n):
        # Use a mask, since the compiler does not vectorise this loop with a condition.
        called = -<int>(values[i] != missing)
        value = values[i] & called
        max_count = value if value > max_count else max_count
    return max_count


cdef inline uint8_t clamp_call(uint8_t value) noexcept nogil:
    cdef uint8_t max_code = MISSING_CALL
    return value if value < max_code else max_code


cdef inline uint8_t pack_four_calls(uint8_t a, uint8_t b, uint8_t c, uint8_t d) noexcept nogil:
    return clamp_call(a) | clamp_call(b) << 2 | clamp_call(c) << 4 | clamp_call(d) << 6


cdef uint8_t encode_by_variant(const StridedBlock* block, RowSelection rows, uint8_t missing,
                               PackedCalls out) noexcept nogil:
    cdef uint64_t words[STAGING_BYTES >> 3]
    cdef uint8_t* staging = <uint8_t*>words
    cdef const uint8_t* calls
    cdef uint8_t max_count = 0
    cdef Py_ssize_t first, n, i, j
    for j in range(block.n_columns):
        for first from 0 <= first < rows.n_rows by 4 * STAGING_BYTES:
            n = min(rows.n_rows - first, <Py_ssize_t>(4 * STAGING_BYTES))
            calls = <const uint8_t*>block.data + j * block.column_stride + rows.start + first
            max_count = max(max_count, find_max_count(calls, n, missing))
            words[(n - 1) // WORD_ROWS] = 0
            for i in range(n // 4):
                staging[i] = pack_four_calls(calls[4 * i], calls[4 * i + 1], calls[4 * i + 2], calls[4 * i + 3])
            if n % 4:
                staging[n // 4] = pack_four_calls(calls[n & -4], calls[min((n & -4) + 1, n - 1)], calls[n - 1], 0)
            for i in range((n + WORD_ROWS - 1) // WORD_ROWS):
                prefetch(calls + block.column_stride + i * WORD_ROWS)
                out.data[(first // WORD_ROWS + i) * out.stride + j] = words[i]
    return max_count


cdef uint8_t encode_by_sample(const StridedBlock* block, RowSelection rows, uint8_t missing,
                              PackedCalls out) noexcept nogil:
    cdef uint8_t staging[8][STAGING_BYTES]
    cdef const uint8_t* calls[4]
    cdef uint8_t* destination
    cdef uint8_t max_count = 0
    cdef Py_ssize_t first, row, sample, n, j
    cdef int k, i
    for row from 0 <= row < rows.n_rows by WORD_ROWS:
        for first from 0 <= first < block.n_columns by STAGING_BYTES:
            n = min(block.n_columns - first, <Py_ssize_t>STAGING_BYTES)
            for k in range(8):
                for i in range(4):
                    sample = rows.start + min(row + 4 * k + i, rows.n_rows - 1)
                    calls[i] = <const uint8_t*>block.data + sample * block.row_stride + first
                    max_count = max(max_count, find_max_count(calls[i], n, missing))
                for j in range(n):
                    staging[k][j] = pack_four_calls(calls[0][j], calls[1][j], calls[2][j], calls[3][j])
            destination = <uint8_t*>(out.data + row // WORD_ROWS * out.stride + first)
            for j in range(n):
                for k in range(8):
                    destination[8 * j + k] = staging[k][j]
    return max_count


cdef bint encode_calls(const StridedBlock* block, bint is_bed, RowSelection rows, PackedCalls out) noexcept nogil:
    cdef uint8_t missing = <uint8_t>MISSING_INT8 if block.dtype == INT8 else 0
    cdef uint8_t max_valid_count = 1 if block.dtype == BOOL else 2
    if is_bed:
        encode_bed(block, rows, out)
        return True
    if block.itemsize != 1 or block.mask:
        return False
    if block.row_stride == 1:
        return encode_by_variant(block, rows, missing, out) <= max_valid_count
    return block.column_stride == 1 and encode_by_sample(block, rows, missing, out) <= max_valid_count


cdef inline void build_lookup_table(Matrix rows, int n_vectors, const double* factors, int n_codes,
                                    double* table) noexcept nogil:
    """table[byte] = the sum of four rows, each times the factor of its call in that byte."""
    cdef vec pair_sums[2][16]
    cdef int v, half, a, b, c, d
    for v in range(n_vectors):
        for half in range(2):
            for b in range(n_codes):
                for a in range(n_codes):
                    pair_sums[half][4 * b + a] = fma(
                        load(rows.data + 2 * half * rows.ld + v * LANES),
                        load(factors + (LOOKUP_VECTORS * a + v) * LANES),
                        load(rows.data + (2 * half + 1) * rows.ld + v * LANES)
                        * load(factors + (LOOKUP_VECTORS * b + v) * LANES),
                    )
        for d in range(n_codes):
            for c in range(n_codes):
                for b in range(n_codes):
                    for a in range(n_codes):
                        store(table + ((64 * d + 16 * c + 4 * b + a) * n_vectors + v) * LANES,
                              pair_sums[0][4 * b + a] + pair_sums[1][4 * d + c])


cdef inline void multiply_call_panel(PackedCalls calls, Matrix rows, int n_vectors, const double* factors,
                                     double* tables, Matrix out) noexcept nogil:
    """`n_vectors` is a compile-time constant. A look-up replaces four multiplications, and usually hits L1."""
    cdef Py_ssize_t width = n_vectors * LANES, group, j
    cdef double* totals = tables + 8 * 256 * width
    cdef const uint64_t* words
    cdef const double* table_entry
    cdef vec total[LOOKUP_VECTORS]
    cdef Matrix four_rows
    cdef uint64_t missing
    cdef int k, v
    memset(totals, 0, calls.n_variants * width * sizeof(double))
    for group in range(calls.n_groups):
        words = calls.data + group * calls.stride
        missing = 0
        for j in range(calls.n_variants):
            missing |= words[j] & (words[j] >> 1)
        for k in range(8):
            four_rows = get_submatrix(rows, group * WORD_ROWS + 4 * k, 0)
            if missing & broadcast_call(1):
                build_lookup_table(four_rows, n_vectors, factors, 4, tables + k * 256 * width)
            else:
                build_lookup_table(four_rows, n_vectors, factors, 3, tables + k * 256 * width)
        for j in range(calls.n_variants):
            prefetch(words + calls.stride + j)
            for v in range(n_vectors):
                total[v] = load(totals + j * width + v * LANES)
            for k in range(8):
                table_entry = tables + k * 256 * width + (<const uint8_t*>(words + j))[k] * width
                for v in range(n_vectors):
                    total[v] = total[v] + load(table_entry + v * LANES)
            for v in range(n_vectors):
                store(totals + j * width + v * LANES, total[v])
    for j in range(calls.n_variants):
        memcpy(out.data + j * out.ld, totals + j * width, width * sizeof(double))


cdef void multiply_call_panels(PackedCalls calls, Matrix rows, Py_ssize_t width, bint has_squares, double* scratch,
                               Matrix out) noexcept nogil:
    """With `has_squares`, column 1 of `rows` is multiplied by the squares of the calls."""
    cdef double factors[4][LOOKUP_VECTORS * LANES]  # by call and by column of the panel
    cdef Py_ssize_t n_remaining = (width + LANES - 1) // LANES, first = 0, n_vectors
    cdef int code, i
    while n_remaining:
        for code in range(4):
            for i in range(LOOKUP_VECTORS * LANES):
                factors[code][i] = code % MISSING_CALL
        if not first:
            factors[2][0] = CALL_COUNT_BASE
            factors[2][1] = 4 if has_squares else 2
            factors[<int>MISSING_CALL][0] = <double>CALL_COUNT_BASE * CALL_COUNT_BASE
        # Use the fewest panels possible, of nearly equal width.
        n_vectors = n_remaining // ((n_remaining + LOOKUP_VECTORS - 1) // LOOKUP_VECTORS)
        if n_vectors == 4:
            multiply_call_panel(calls, get_submatrix(rows, 0, first), 4, &factors[0][0], scratch,
                                get_submatrix(out, 0, first))
        elif n_vectors == 3:
            multiply_call_panel(calls, get_submatrix(rows, 0, first), 3, &factors[0][0], scratch,
                                get_submatrix(out, 0, first))
        elif n_vectors == 2:
            multiply_call_panel(calls, get_submatrix(rows, 0, first), 2, &factors[0][0], scratch,
                                get_submatrix(out, 0, first))
        else:
            multiply_call_panel(calls, get_submatrix(rows, 0, first), 1, &factors[0][0], scratch,
                                get_submatrix(out, 0, first))
        first += n_vectors * LANES
        n_remaining -= n_vectors


cdef void multiply_calls(PackedCalls calls, Matrix rows, Py_ssize_t width, double* scratch, Matrix out) noexcept nogil:
    multiply_call_panels(calls, rows, width, False, scratch, out)


cdef inline bits is_called(vec value, vec missing) noexcept nogil:
    return equal(value, value) & ~equal(value, missing)


cdef void mask_missing_calls(Columns x, const double* active, const double* missing, double* squares,
                             PackedCalls out) noexcept nogil:
    cdef vec total[2]
    cdef vec value, missing_code
    cdef bits called, complete
    cdef uint64_t word
    cdef double* address
    cdef Py_ssize_t row, j
    cdef int i, k
    for j in range(x.n_columns):
        total[0] = total[1] = splat(0)
        missing_code = splat(missing[j])
        for row from 0 <= row < x.n_rows by WORD_ROWS:
            address = x.data + j * x.stride + row
            complete = is_called(load(address), missing_code)
            for i in range(1, WORD_ROWS // LANES):
                complete &= is_called(load(address + i * LANES), missing_code)
            word = 0
            if any_set(~complete):
                for i in range(WORD_ROWS // LANES):
                    called = is_called(load(address + i * LANES), missing_code)
                    if any_set(~called):
                        for k in range(i * LANES, (i + 1) * LANES):
                            (<uint8_t*>&word)[k // 4] |= (
                                MISSING_CALL * ((address[k] != address[k]) | (address[k] == missing[j])) << 2 * (k % 4)
                            )
                        store(address + i * LANES, where(called, load(address + i * LANES), splat(0)))
            out.data[row // WORD_ROWS * out.stride + j] = word
            for i in range(WORD_ROWS // LANES):
                value = load(address + i * LANES) * load(active + row + i * LANES)
                store(address + i * LANES, value)
                total[i % 2] = fma(value, value, total[i % 2])
        squares[j] += lane_sum(total[0] + total[1])


cdef void summarize_calls(double* calls, double missing, const double* role, const double* y, Py_ssize_t n,
                          double* weight, CallStatistics* statistics) noexcept nogil:
    cdef vec zero = splat(0), one = splat(1), n_called = zero, call_sum = zero, value
    cdef vec maxima[4]
    cdef bits called, fitted, case, control
    cdef Py_ssize_t i
    cdef int k
    for k in range(4):
        maxima[k] = splat(-INFINITY)
        statistics.maxima[k] = -INFINITY
    for i from 0 <= i < n by LANES:
        value = load(calls + i)
        called = is_called(value, splat(missing))
        value = where(called, value, zero)
        store(calls + i, value)
        n_called = n_called + where(called, vabs(load(role + i)), zero)
        call_sum = fma(value, vabs(load(role + i)), call_sum)
        fitted = called & is_positive(load(role + i))
        store(weight + i, where(fitted, one, zero))
        case = fitted & is_positive(load(y + i))
        control = fitted & less(load(y + i), one)
        maxima[0] = vmax(maxima[0], where(case, value, splat(-INFINITY)))
        maxima[1] = vmax(maxima[1], where(case, -value, splat(-INFINITY)))
        maxima[2] = vmax(maxima[2], where(control, value, splat(-INFINITY)))
        maxima[3] = vmax(maxima[3], where(control, -value, splat(-INFINITY)))
    statistics.n_called = lane_sum(n_called)
    statistics.call_sum = lane_sum(call_sum)
    for k in range(4):
        update_maximum(&statistics.maxima[k], maxima[k])
