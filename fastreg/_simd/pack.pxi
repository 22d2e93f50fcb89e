# Copies rows of any dtype and layout into a column-major float64 tile.

from libc.math cimport fabs, ldexp
from libc.stdint cimport int16_t, int32_t, int8_t, uint16_t, uint32_t, uint8_t
from libc.string cimport memcpy

cdef enum:
    STAGING_LENGTH = 1024  # doubles converted at a time, before they are transposed
    TRANSPOSE_ROWS = 32  # rows transposed at a time: whole cache lines are written, and those read stay in L1

cdef double[4] NO_SHIFT = [0, 0, 0, 0]


cdef union Scalar:
    double float64
    float float32
    long double long_double
    int8_t int8
    int16_t int16
    int32_t int32
    int64_t int64
    uint8_t uint8
    uint16_t uint16
    uint32_t uint32
    uint64_t uint64


cdef inline double half_to_double(uint16_t half) noexcept nogil:
    cdef int exponent = (half >> 10) & 31, fraction = half & 1023
    cdef double magnitude
    if exponent == 31:
        magnitude = NAN if fraction else INFINITY
    else:
        magnitude = ldexp(fraction + 1024, exponent - 25) if exponent else ldexp(fraction, -24)
    return -magnitude if half >> 15 else magnitude


cdef inline double read_int64(uint64_t integer, bint is_signed, double shift) noexcept nogil:
    """integer - shift, converted in 32-bit halves so that nanosecond timestamps are not rounded before the shift.

    Each half is written into the mantissa of a power of 2, since AVX2 has no conversion from 64-bit integers.
    """
    cdef Scalar high, low
    high.float64 = 2.0 ** 84 + (2.0 ** 63 if is_signed else 0)
    low.float64 = 2.0 ** 52
    high.uint64 ^= integer >> 32
    low.uint64 ^= <uint32_t>integer
    return (high.float64 - (2.0 ** 84 + (2.0 ** 63 if is_signed else 0)) - shift) + (low.float64 - 2.0 ** 52)


cdef inline double read_scalar(const char* address, Dtype dtype, double shift) noexcept nogil:
    """The value at `address`, which may be unaligned, minus `shift`."""
    cdef Scalar x
    if dtype == FLOAT64:
        memcpy(&x.float64, address, 8)
        return x.float64 - shift
    elif dtype == FLOAT32:
        memcpy(&x.float32, address, 4)
        return x.float32 - shift
    elif dtype == INT64 or dtype == UINT64:
        memcpy(&x.uint64, address, 8)
        return read_int64(x.uint64, dtype == INT64, shift)
    elif dtype == INT32:
        memcpy(&x.int32, address, 4)
        return x.int32 - shift
    elif dtype == UINT32:
        memcpy(&x.uint32, address, 4)
        return x.uint32 - shift
    elif dtype == INT16:
        memcpy(&x.int16, address, 2)
        return x.int16 - shift
    elif dtype == UINT16:
        memcpy(&x.uint16, address, 2)
        return x.uint16 - shift
    elif dtype == INT8:
        return <int8_t>address[0] - shift
    elif dtype == UINT8:
        return <uint8_t>address[0] - shift
    elif dtype == BOOL:
        return min(<uint8_t>address[0], <uint8_t>1) - shift
    elif dtype == FLOAT16:
        memcpy(&x.uint16, address, 2)
        return half_to_double(x.uint16) - shift
    memcpy(&x.long_double, address, sizeof(long double))
    return <double>(x.long_double - shift)


cdef inline double read_byte_swapped(const StridedBlock* block, const char* address, double shift) noexcept nogil:
    cdef char native[16]
    cdef int i
    for i in range(block.itemsize):
        native[i] = address[block.itemsize - 1 - i]
    return read_scalar(native, block.dtype, shift)


cdef inline void convert_values_as(Dtype dtype, int itemsize, const char* source, Py_ssize_t stride, Py_ssize_t n,
                                   double shift, double* out) noexcept nogil:
    cdef Py_ssize_t i
    if stride == itemsize:
        for i in range(n):
            out[i] = read_scalar(source + i * itemsize, dtype, shift)
    else:
        for i in range(n):
            out[i] = read_scalar(source + i * stride, dtype, shift)


cdef void convert_values(const StridedBlock* block, const char* source, Py_ssize_t stride, Py_ssize_t n, double shift,
                         double* out) noexcept nogil:
    """Convert `n` values `stride` bytes apart. Each common dtype is passed as a constant, so that it vectorises."""
    cdef Py_ssize_t i
    if block.is_byte_swapped:
        for i in range(n):
            out[i] = read_byte_swapped(block, source + i * stride, shift)
    elif block.dtype == FLOAT64 and stride == 16:
        # Rows of two or three columns are too short to transpose, but a constant stride vectorises.
        convert_values_as(FLOAT64, 8, source, 16, n, shift, out)
    elif block.dtype == FLOAT64 and stride == 24:
        convert_values_as(FLOAT64, 8, source, 24, n, shift, out)
    elif block.dtype == FLOAT64:
        convert_values_as(FLOAT64, 8, source, stride, n, shift, out)
    elif block.dtype == FLOAT32:
        convert_values_as(FLOAT32, 4, source, stride, n, shift, out)
    elif block.dtype == INT64:
        convert_values_as(INT64, 8, source, stride, n, shift, out)
    elif block.dtype == INT32:
        convert_values_as(INT32, 4, source, stride, n, shift, out)
    elif block.dtype == INT16:
        convert_values_as(INT16, 2, source, stride, n, shift, out)
    elif block.dtype == INT8:
        convert_values_as(INT8, 1, source, stride, n, shift, out)
    elif block.dtype == UINT32:
        convert_values_as(UINT32, 4, source, stride, n, shift, out)
    elif block.dtype == UINT16:
        convert_values_as(UINT16, 2, source, stride, n, shift, out)
    elif block.dtype == UINT8:
        convert_values_as(UINT8, 1, source, stride, n, shift, out)
    elif block.dtype == BOOL:
        convert_values_as(BOOL, 1, source, stride, n, shift, out)
    else:
        convert_values_as(block.dtype, block.itemsize, source, stride, n, shift, out)


cdef inline Py_ssize_t get_block_row(const StridedBlock* block, RowSelection rows, Py_ssize_t i) noexcept nogil:
    return (rows.order[rows.start + i] if rows.order else rows.start + i) - block.first_row


cdef inline void transpose_rows(bint is_gather, const StridedBlock* block, RowSelection rows, const double* shift,
                                double* out, Py_ssize_t stride, PrefetchState* prefetch_state) noexcept nogil:
    """Transpose four columns at a time. The last group of four may overlap the one before it."""
    cdef const char* source[4]
    cdef const char* column
    cdef const char* address
    cdef const double* center
    cdef const int64_t* order = rows.order + rows.start if is_gather else NULL
    cdef Py_ssize_t width = block.n_columns, row_stride = block.row_stride, n = rows.n_rows
    cdef Py_ssize_t first, last, group_start, i, j
    cdef Py_ssize_t rows_per_band = n if width <= 8 else TRANSPOSE_ROWS
    cdef const char* base = block.data + ((0 if is_gather else rows.start) - block.first_row) * row_stride
    cdef PrefetchCursor cursor = reserve_prefetch_range(prefetch_state, n // 4 * ((width + 3) // 4), out)
    cdef int k
    for first from 0 <= first < n by rows_per_band:
        last = min(first + rows_per_band, n)
        for group_start in range(0, width, 4):
            j = min(group_start, width - 4)
            column = base + j * sizeof(double)
            center = shift + j if shift else <const double*>NO_SHIFT
            address = column + first * row_stride
            for i in range(first, last, 4):
                for k in range(4):
                    source[k] = column + order[i + k] * row_stride if is_gather else address + k * row_stride
                address += 4 * row_stride
                prefetch_next_line(&cursor)
                transpose_4x4(source, center, out + j * stride + i, stride)


cdef void pack_float64_rows(const StridedBlock* block, RowSelection rows, const double* shift, double* out,
                            Py_ssize_t stride, PrefetchState* prefetch_state) noexcept nogil:
    if rows.order:
        transpose_rows(True, block, rows, shift, out, stride, NULL)
    else:
        transpose_rows(False, block, rows, shift, out, stride, prefetch_state)


cdef void pack_converted_rows(const StridedBlock* block, RowSelection rows, const double* shift, double* out,
                              Py_ssize_t stride, PrefetchState* prefetch_state) noexcept nogil:
    """Convert each sub-block to float64 along its rows, which have the smaller stride, and then transpose it."""
    cdef double staging[STAGING_LENGTH]
    cdef StridedBlock sub_block = block[0]
    cdef RowSelection sub_block_rows = RowSelection(0, 0, NULL)
    cdef const char* first_column
    cdef Py_ssize_t first = 0, i = 0, k, column
    sub_block.data = <const char*>staging
    sub_block.first_row = 0
    while first < block.n_columns:
        # The last sub-block may overlap the one before it, because a transpose needs four columns.
        column = min(first, block.n_columns - 4)
        sub_block.n_columns = min(block.n_columns - column, STAGING_LENGTH // PAD)
        sub_block.row_stride = sub_block.n_columns * sizeof(double)
        first_column = block.data + column * block.column_stride
        i = 0
        while i < rows.n_rows:
            sub_block_rows.n_rows = min(rows.n_rows - i, (STAGING_LENGTH // sub_block.n_columns) & -PAD)
            if not rows.order and block.row_stride == sub_block.n_columns * block.column_stride:
                convert_values(block, first_column + get_block_row(block, rows, i) * block.row_stride,
                               block.column_stride, sub_block_rows.n_rows * sub_block.n_columns, 0, staging)
            else:
                for k in range(sub_block_rows.n_rows):
                    convert_values(block, first_column + get_block_row(block, rows, i + k) * block.row_stride,
                                   block.column_stride, sub_block.n_columns, 0, staging + k * sub_block.n_columns)
            pack_float64_rows(&sub_block, sub_block_rows, shift + column if shift else NULL, out + column * stride + i,
                              stride, prefetch_state)
            i += sub_block_rows.n_rows
        first = column + sub_block.n_columns


cdef void pack_columns(const StridedBlock* block, RowSelection rows, const double* shift, double* out,
                       Py_ssize_t stride) noexcept nogil:
    cdef const char* column
    cdef const char* address
    cdef double center
    cdef Py_ssize_t i, j
    for j in range(block.n_columns):
        column = block.data + j * block.column_stride
        center = shift[j] if shift else 0
        if not rows.order:
            address = column + get_block_row(block, rows, 0) * block.row_stride
            convert_values(block, address, block.row_stride, rows.n_rows, center, out + j * stride)
            continue
        if block.dtype == FLOAT64 and not block.is_byte_swapped:
            for i in range(rows.n_rows):
                out[j * stride + i] = read_scalar(column + get_block_row(block, rows, i) * block.row_stride, FLOAT64,
                                                  center)
            continue
        for i in range(rows.n_rows):
            address = column + get_block_row(block, rows, i) * block.row_stride
            if block.is_byte_swapped:
                out[j * stride + i] = read_byte_swapped(block, address, center)
            else:
                out[j * stride + i] = read_scalar(address, block.dtype, center)


cdef inline bint can_pack_by_rows(const StridedBlock* block, const double* shift) noexcept nogil:
    cdef Py_ssize_t j
    if block.n_columns < 4 or fabs(<double>block.column_stride) > fabs(<double>block.row_stride):
        return False
    if shift and block.itemsize >= 8 and block.dtype != FLOAT64:
        # Rows are converted before they are shifted, which would round values that are wider than float64.
        for j in range(block.n_columns):
            if block.dtype == LONG_DOUBLE or fabs(shift[j]) > 2.0 ** 52:
                return False
    return True


cdef void fill_nulls_with_nan(const uint8_t* bitmap, Py_ssize_t start, Py_ssize_t n, double* out) noexcept nogil:
    """Bit start + i is set if row i is valid. Testing 64 bits at a time avoids unpredictable branches."""
    cdef Py_ssize_t bit = start, stop = start + n
    cdef uint64_t word
    while bit < stop:
        if (bit & -8) + 64 <= stop:
            memcpy(&word, bitmap + (bit >> 3), 8)
            if not ~word:
                bit = (bit & -8) + 64
                continue
        if bitmap[bit >> 3] == 255:
            bit = (bit & -8) + 8
            continue
        if not bitmap[bit >> 3] >> (bit & 7) & 1:
            out[bit - start] = NAN
        bit += 1


cdef inline void fill_masked_with_nan(const StridedBlock* block, RowSelection rows, Py_ssize_t column,
                                      double* out) noexcept nogil:
    """Skip eight consecutive rows at once if none of them is masked."""
    cdef const uint8_t* mask = <const uint8_t*>block.mask + column * block.mask_column_stride
    cdef Py_ssize_t start = block.first_bit + rows.start - block.first_row, first, last, i
    cdef uint64_t mask_word
    if block.is_bitmap and not rows.order:
        fill_nulls_with_nan(mask, start, rows.n_rows, out)
        return
    for first in range(0, rows.n_rows, 8):
        last = min(first + 8, rows.n_rows)
        if last == first + 8 and block.mask_row_stride == 1 and not rows.order:
            memcpy(&mask_word, mask + start + first, 8)
            if not mask_word:
                continue
        for i in range(first, last):
            out[i] = NAN if is_masked(block, get_block_row(block, rows, i), column) else out[i]


cdef void pack_general_block(const StridedBlock* block, RowSelection rows, const double* shift, double* out,
                             Py_ssize_t stride, PrefetchState* prefetch_state) noexcept nogil:
    cdef RowSelection transposed = rows, remaining = rows
    cdef Py_ssize_t j
    transposed.n_rows = rows.n_rows & -PAD if can_pack_by_rows(block, shift) else 0
    if transposed.n_rows and block.dtype == FLOAT64 and block.column_stride == 8 and not block.is_byte_swapped:
        pack_float64_rows(block, transposed, shift, out, stride, prefetch_state)
    elif transposed.n_rows:
        pack_converted_rows(block, transposed, shift, out, stride, prefetch_state)
    remaining.start += transposed.n_rows
    remaining.n_rows -= transposed.n_rows
    if remaining.n_rows:
        pack_columns(block, remaining, shift, out + transposed.n_rows, stride)
    for j in range(block.n_columns if block.mask else 0):
        fill_masked_with_nan(block, rows, j, out + j * stride)


cdef void pack_block(const StridedBlock* block, RowSelection rows, const double* shift, double* out, Py_ssize_t stride,
                     PrefetchState* prefetch_state) noexcept nogil:
    """Contiguous float64 columns take the fast path, since a table makes one call for each of them."""
    cdef const char* column = block.data + (rows.start - block.first_row) * sizeof(double)
    cdef Py_ssize_t i, j, k
    cdef PrefetchCursor cursor
    cdef vec center
    if (block.dtype != FLOAT64 or block.row_stride != sizeof(double) or block.is_byte_swapped or rows.order
            or rows.n_rows % PAD):
        pack_general_block(block, rows, shift, out, stride, prefetch_state)
        return
    for j in range(block.n_columns):
        center = splat(shift[j] if shift else 0)
        cursor = reserve_prefetch_range(prefetch_state, rows.n_rows // (2 * PAD), out)
        cursor.bytes_per_step //= 2
        for i from 0 <= i < rows.n_rows by PAD:
            prefetch_next_line(&cursor)
            for k from i <= k < i + PAD by LANES:
                store(out + k, load(column + k * sizeof(double)) - center)
        if block.mask:
            fill_masked_with_nan(block, rows, j, out)
        column += block.column_stride
        out += stride
