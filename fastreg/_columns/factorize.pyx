"""Single-pass factorisation of a column with an open-addressing hash table.

For a million labels, sorting them or one dict lookup per row takes longer than the fit.
"""

import numpy as np

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint64_t, uint8_t, uintptr_t
from libc.string cimport memcmp, memcpy

cdef extern from "simd.h" nogil:
    void prefetch(const void*)

cdef enum:
    # log2 of the initial slot count: 16 KB, which fits in the L1 cache.
    INITIAL_TABLE_BITS = 10
    # log2 of the entry count of the address cache in `factorize_objects`: 48 KB of stack.
    ADDRESS_CACHE_BITS = 12
    # The table grows at a load factor of 1 / SLOTS_PER_CODE, which keeps probe sequences short.
    SLOTS_PER_CODE = 4
    # Codes are int32, which the next doubling of the table could overflow.
    MAX_CODES = 1 << 30
    # Items are hashed one uint64 at a time.
    WORD_BYTES = 8
    # Items up to this size are compared without reading their first occurrence, which would miss the cache.
    MAX_SHORT_BYTES = 2 * WORD_BYTES
    # The number of rows between prefetching a slot and reading it.
    PREFETCH_DISTANCE = 16
    # log2 of the slot count up to which the table stays in the L2 cache, and needs no prefetch.
    MAX_CACHED_TABLE_BITS = 14
    # Signals are checked at this interval: at most about 0.1 s, when each row is a new label and a cache miss.
    ROWS_PER_SIGNAL_CHECK = 1 << 18

# 2^64 divided by the golden ratio: the high bits of a product with it are well distributed (Fibonacci hashing).
cdef uint64_t HASH_MULTIPLIER = 0x9E3779B97F4A7C15

# The word at offset WORD_BYTES - k is a mask of the first k bytes, in either byte order.
cdef const char* PREFIX_MASK_BYTES = b"\xff\xff\xff\xff\xff\xff\xff\xff\0\0\0\0\0\0\0\0"

cdef struct Slot:
    uint64_t hash
    int32_t code
    # min(item size, MAX_SHORT_BYTES + 1) + 1, or 0 in an empty slot.
    int32_t size_class

cdef struct FirstItem:
    Py_ssize_t row
    uint64_t word  # the leading bytes, if the item is longer than one word

cdef struct ByteSpan:
    const uint8_t* data
    Py_ssize_t size

# Fixed-`size` items at intervals of `stride`, or variable-size items delimited by `offsets`. `end` bounds the buffer.
cdef struct ItemBuffer:
    const uint8_t* data
    const uint8_t* end
    const int64_t* offsets
    Py_ssize_t stride
    Py_ssize_t size

cdef object SLOT_DTYPE = np.dtype([("hash", "u8"), ("code", "i4"), ("size_class", "i4")])
cdef object FIRST_ITEM_DTYPE = np.dtype([("row", np.intp), ("word", "u8")])


cdef inline uint64_t hash_item(ByteSpan item, const uint8_t* end) noexcept nogil:
    """Injective on items of equal size up to WORD_BYTES, so those need no byte comparison."""
    cdef uint64_t word, mask, result = 0
    cdef Py_ssize_t size, start = 0
    while start < item.size:
        size = min(item.size - start, WORD_BYTES)
        if end - (item.data + start) >= WORD_BYTES:
            # Loading a whole word and masking it avoids an unpredictable branch on the length.
            memcpy(&word, item.data + start, WORD_BYTES)
            memcpy(&mask, PREFIX_MASK_BYTES + WORD_BYTES - size, WORD_BYTES)
            word &= mask
        else:
            word = 0
            memcpy(&word, item.data + start, size)
        result = (result ^ word) * HASH_MULTIPLIER
        result = (result ^ (result >> 32)) * HASH_MULTIPLIER
        start += WORD_BYTES
    return result


cdef Slot[::1] rehash_slots(Slot[::1] old_slots, int table_bits):
    cdef Slot[::1] slots = np.zeros(<Py_ssize_t>1 << table_bits, SLOT_DTYPE)
    cdef Py_ssize_t k, slot_index
    for k in range(old_slots.shape[0]):
        if k % ROWS_PER_SIGNAL_CHECK == 0:
            PyErr_CheckSignals()
        if old_slots[k].size_class:
            slot_index = old_slots[k].hash >> (64 - table_bits)
            while slots[slot_index].size_class:
                slot_index = (slot_index + 1) & (slots.shape[0] - 1)
            slots[slot_index] = old_slots[k]
    return slots


cdef inline ByteSpan get_item(const ItemBuffer* items, Py_ssize_t row) noexcept nogil:
    if items.offsets != NULL:
        return ByteSpan(items.data + items.offsets[row], items.offsets[row + 1] - items.offsets[row])
    return ByteSpan(items.data + row * items.stride, items.size)


cdef inline bint is_same_item(const ItemBuffer* items, ByteSpan item, const FirstItem* first) noexcept nogil:
    """Compare `item` with the first item of a code that has the same hash and size class."""
    if item.size <= WORD_BYTES:
        return True
    if item.size <= MAX_SHORT_BYTES:
        # The hash is injective in the last word, so it and the first word determine the item.
        return memcmp(&first.word, item.data, WORD_BYTES) == 0
    cdef ByteSpan other = get_item(items, first.row)
    return other.size == item.size and memcmp(other.data, item.data, item.size) == 0


cdef tuple factorize_items(const ItemBuffer* items, Py_ssize_t n_rows):
    cdef Py_ssize_t row, slot_index, n_codes = 0
    cdef int table_bits = INITIAL_TABLE_BITS, size_class
    cdef uint64_t hashes[PREFETCH_DISTANCE]
    cdef uint64_t hash
    cdef ByteSpan item
    cdef Slot* slot
    cdef Slot[::1] slots = np.zeros(1 << table_bits, SLOT_DTYPE)
    cdef int32_t[::1] codes = np.empty(n_rows, np.int32)
    cdef FirstItem[::1] first_items = np.empty(slots.shape[0] // SLOTS_PER_CODE, FIRST_ITEM_DTYPE)
    with nogil:
        for row in range(min(n_rows, <Py_ssize_t>PREFETCH_DISTANCE)):
            hashes[row] = hash_item(get_item(items, row), items.end)
        for row in range(n_rows):
            if (row + 1) & (ROWS_PER_SIGNAL_CHECK - 1) == 0:
                with gil:
                    PyErr_CheckSignals()
            hash = hashes[row % PREFETCH_DISTANCE]
            if row + PREFETCH_DISTANCE < n_rows:
                hashes[row % PREFETCH_DISTANCE] = hash_item(get_item(items, row + PREFETCH_DISTANCE), items.end)
                if table_bits > MAX_CACHED_TABLE_BITS:
                    prefetch(&slots[hashes[row % PREFETCH_DISTANCE] >> (64 - table_bits)])
            item = get_item(items, row)
            size_class = min(item.size, MAX_SHORT_BYTES + 1) + 1
            slot_index = hash >> (64 - table_bits)
            while True:
                slot = &slots[slot_index]
                if slot.hash == hash and slot.size_class == size_class:
                    if is_same_item(items, item, &first_items[slot.code]):
                        break
                elif not slot.size_class:
                    slot[0] = Slot(hash, n_codes, size_class)
                    first_items[n_codes].row = row
                    if item.size > WORD_BYTES:
                        memcpy(&first_items[n_codes].word, item.data, WORD_BYTES)
                    n_codes += 1
                    break
                slot_index = (slot_index + 1) & (slots.shape[0] - 1)
            codes[row] = slot.code
            if n_codes == first_items.shape[0]:
                with gil:
                    if n_codes == MAX_CODES:
                        raise ValueError("a column has more than 2^30 distinct labels")
                    table_bits += 1
                    slots = rehash_slots(slots, table_bits)
                    first_items = np.concatenate([first_items.base] * 2)
    return np.asarray(codes), first_items.base["row"][:n_codes].copy()


def factorize_fixed_width(array):
    """Each row's code, and the first row of each code. Items are equal if their bytes are equal."""
    cdef const uint8_t[:, :] rows = array[:, None].view(np.uint8)
    cdef ItemBuffer items = ItemBuffer(NULL, NULL, NULL, rows.strides[0], rows.shape[1])
    if rows.shape[0] and rows.shape[1]:
        items.data = &rows[0, 0]
        items.end = items.data + max(0, (rows.shape[0] - 1) * items.stride) + items.size
    return factorize_items(&items, rows.shape[0])


def factorize_strings(const uint8_t[::1] data not None, const int64_t[::1] offsets not None):
    """Like `factorize_fixed_width`, for Arrow strings: row i is ``data[offsets[i] : offsets[i + 1]]``."""
    cdef Py_ssize_t row
    cdef bint is_valid = offsets.shape[0] and offsets[0] >= 0 and offsets[offsets.shape[0] - 1] <= data.shape[0]
    for row in range(offsets.shape[0] - 1):
        is_valid &= offsets[row] <= offsets[row + 1]
    if not is_valid:
        raise ValueError("the offsets of a string column are corrupt: they decrease or exceed the data buffer")
    cdef ItemBuffer items = ItemBuffer(NULL, NULL, &offsets[0], 0, 0)
    if data.shape[0]:
        items.data = &data[0]
        items.end = items.data + data.shape[0]
    return factorize_items(&items, offsets.shape[0] - 1)


def factorize_objects(array):
    """Each row's code, and the object of each code. Objects are compared as dict keys."""
    # CSV readers create one object per distinct string, so most rows hit this direct-mapped cache of addresses.
    cdef PyObject* cached_addresses[1 << ADDRESS_CACHE_BITS]
    cdef int32_t cached_codes[1 << ADDRESS_CACHE_BITS]
    cdef Py_buffer view
    cdef int32_t[::1] codes = np.empty(len(array), np.int32)
    cdef dict code_by_object = {}
    cdef Py_ssize_t row, slot_index
    cdef PyObject* address
    for slot_index in range(1 << ADDRESS_CACHE_BITS):
        cached_addresses[slot_index] = NULL
    if array.dtype != object or array.ndim != 1:
        raise TypeError(f"array must be 1-D with dtype object, got {array.ndim}-D {array.dtype}")
    if not array.flags.aligned:
        array = array.copy()
    # A typed memoryview of objects cannot be const, and pandas returns read-only arrays.
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    try:
        for row in range(codes.shape[0]):
            if (row + 1) & (ROWS_PER_SIGNAL_CHECK - 1) == 0:
                PyErr_CheckSignals()
            address = (<PyObject**>(<char*>view.buf + row * view.strides[0]))[0]
            slot_index = (<uintptr_t>address * HASH_MULTIPLIER) >> (64 - ADDRESS_CACHE_BITS)
            if cached_addresses[slot_index] != address:
                item = <object>address
                code = code_by_object.get(item)
                if code is None:
                    code = len(code_by_object)
                    code_by_object[item] = code
                cached_addresses[slot_index] = address
                cached_codes[slot_index] = code
            codes[row] = cached_codes[slot_index]
    finally:
        PyBuffer_Release(&view)
    return np.asarray(codes), list(code_by_object)
