"""Split delimited text into columns and parse their decimal numbers, without a Python object for each cell.

A text column is a bytes object in which each cell ends with a newline.
"""

from libc.math cimport NAN, fma
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memchr, memcpy

import numpy as np

cdef enum:
    MAX_EXACT_POWER = 22  # the largest power of 10 that float64 holds exactly
    MAX_DIGITS = 18  # so that the digits fit in a signed 64-bit integer
    MAX_EXPONENT_DIGITS = 3

# The correction to a rounded product or quotient has a relative error of 1e-15, so it rounds the same way as the exact
# one unless changing it by this fraction changes the result.
cdef double CORRECTION_MARGIN = 1e-12

cdef double[MAX_EXACT_POWER + 1] POWERS_OF_TEN
for _power in range(MAX_EXACT_POWER + 1):
    POWERS_OF_TEN[_power] = float(10 ** int(_power))


cdef inline bint is_blank(char character) noexcept nogil:
    return character == c" " or character == c"\t" or character == c"\f" or character == c"\v"


cdef inline bint is_digit(char character) noexcept nogil:
    return c"0" <= character <= c"9"


cdef Py_ssize_t count_newlines(const char* text, Py_ssize_t n_bytes) noexcept:
    """`bytes.count` takes as long as parsing the numbers does."""
    cdef const char* end = text + n_bytes
    cdef Py_ssize_t n_newlines = 0
    while text := <const char*>memchr(text, c"\n", end - text):
        n_newlines += 1
        text += 1
    return n_newlines


cdef inline char* read_cell(char* cursor, char separator, char** cell_end) noexcept nogil:
    """Remove the quotes of the cell at `cursor` in place. Return its delimiter, or NULL if a quote is not closed."""
    cdef char* output = cursor
    if cursor[0] == c'"':
        cursor += 1
        while cursor[0] != c'"' or cursor[1] == c'"':
            if cursor[0] == c"\n":
                return NULL
            output[0] = cursor[0]
            output += 1
            cursor += 1 + (cursor[0] == c'"')
        cursor += 1
    while cursor[0] != c"\n" and not (cursor[0] == separator if separator else is_blank(cursor[0])):
        output[0] = cursor[0]
        output += 1
        cursor += 1
    cell_end[0] = output
    return cursor


def split_columns(list lines not None, str separator, Py_ssize_t n_columns, list column_indices not None):
    """Return the text columns at `column_indices`, and -1; or no columns and the index of the first malformed line.

    Each of `lines` ends with its only newline. A `separator` of None is any run of spaces and tabs.
    """
    cdef bytearray text = bytearray("".join(lines) + "\n", "utf-8")
    cdef char delimiter = ord(separator) if separator else 0
    cdef Py_ssize_t n_rows = len(lines), row, column, n_bytes, k
    if (n_newlines := count_newlines(text, len(text)) - 1) != n_rows:
        raise ValueError(f"expected one newline in each of the {n_rows} lines; got {n_newlines} in all")
    output_index_array = np.full(n_columns, -1, np.intp)
    output_index_array[column_indices] = np.arange(len(column_indices))
    cdef const Py_ssize_t[::1] output_indices = output_index_array
    cdef Py_ssize_t[:, :, ::1] spans = np.zeros((len(column_indices), n_rows, 2), np.intp)  # offset and length
    cdef char* start = text
    cdef char* cursor = start
    cdef char* cell
    cdef char* cell_end = NULL
    for row in range(n_rows):
        column = 0
        while True:
            while not delimiter and is_blank(cursor[0]):
                cursor += 1
            if not delimiter and cursor[0] == c"\n":
                break
            cell, cursor = cursor, read_cell(cursor, delimiter, &cell_end)
            if not cursor or column == n_columns:
                return [], row
            k = output_indices[column]
            if k >= 0:
                spans[k, row, 0], spans[k, row, 1] = cell - start, cell_end - cell
            column += 1
            if cursor[0] == c"\n":
                break
            cursor += 1
        if column != n_columns:
            return [], row
        cursor += 1

    cdef bytearray output = bytearray(len(text))
    cdef char* cells = output
    columns = []
    for k in range(len(column_indices)):
        n_bytes = 0
        for row in range(n_rows):
            memcpy(cells + n_bytes, start + spans[k, row, 0], spans[k, row, 1])
            n_bytes += spans[k, row, 1] + 1
            cells[n_bytes - 1] = c"\n"
        columns.append(cells[:n_bytes])
    return columns, -1


cdef inline double scale_digits(int64_t digits, int exponent) noexcept nogil:
    """Return digits * 10^exponent correctly rounded, or NaN if that is too close to a tie to decide."""
    cdef double high = <double>digits, low = <double>(digits - <int64_t>high)
    cdef double power = POWERS_OF_TEN[abs(exponent)], value, correction
    if exponent < 0:
        value = high / power
        correction = (fma(-value, power, high) + low) / power
    else:
        value = high * power
        correction = fma(low, power, fma(high, power, -value))
    cdef double result = value + correction * (1 + CORRECTION_MARGIN)
    return result if result == value + correction * (1 - CORRECTION_MARGIN) else NAN


cdef inline double parse_decimal(const char** position) noexcept nogil:
    """Return the number at `position`, or NaN unless the whole cell is a decimal in the range of `scale_digits`."""
    cdef const char* cursor = position[0]
    cdef double sign = -1 if cursor[0] == c"-" else 1
    cdef uint64_t digits = 0
    cdef long n_digits = 0, n_significant_digits = 0, exponent = 0, stated_exponent = 0, exponent_sign, k
    cdef bint has_point = False
    cursor += cursor[0] == c"-" or cursor[0] == c"+"
    while is_digit(cursor[0]) or (cursor[0] == c"." and not has_point):
        if cursor[0] == c".":
            has_point = True
        else:
            digits = 10 * digits + (cursor[0] - c"0")
            n_digits += 1
            n_significant_digits += n_significant_digits > 0 or digits > 0
            exponent -= has_point
        cursor += 1
    if cursor[0] == c"e" or cursor[0] == c"E":
        exponent_sign = -1 if cursor[1] == c"-" else 1
        cursor += 1 + (cursor[1] == c"-" or cursor[1] == c"+")
        k = 0
        while k < MAX_EXPONENT_DIGITS and is_digit(cursor[k]):
            stated_exponent = 10 * stated_exponent + (cursor[k] - c"0")
            k += 1
        exponent += exponent_sign * stated_exponent
        n_digits *= k > 0
        cursor += k
    position[0] = cursor
    if cursor[0] != c"\n" or not n_digits or n_significant_digits > MAX_DIGITS or abs(exponent) > MAX_EXACT_POWER:
        return NAN
    return sign * scale_digits(digits, exponent)


def parse_decimals(bytes column not None):
    """Return the correctly rounded numbers of a text column, and the rows that it leaves to a general parser."""
    number_array = np.empty(count_newlines(column, len(column)))
    cdef double[::1] numbers = number_array
    cdef const char* cursor = column
    cdef Py_ssize_t row
    with nogil:
        for row in range(numbers.shape[0]):
            numbers[row] = parse_decimal(&cursor)
            while cursor[0] != c"\n":
                cursor += 1
            cursor += 1
    return number_array, np.flatnonzero(np.isnan(number_array))
