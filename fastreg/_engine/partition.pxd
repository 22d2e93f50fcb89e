# Partition a pass into tiles, blocks and tasks. Only n_workers and n_slots depend on the thread count.

from libc.math cimport sqrt

from fastreg._engine.reductions cimport CLUSTER_SCORES, MOMENTS, PassRequest, count_equations, get_sums_length
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._engine.tile cimport ColumnLayout
from fastreg._simd.interface cimport PAD, pad_length

cdef enum:
    BLOCK_ROWS = 4096  # the least squares error bound assumes float64 sums of about this many rows
    MAX_TASKS = 256  # the size limit of the thread pool
    MAX_SLOT_DOUBLES = 1 << 19  # memory for the partial sums of the tasks that await merging
    SMALL_TILE_DOUBLES = 1 << 13  # a pass without matrix products is fastest if its tile stays close to L1
    MIN_TILE_ROWS = 64
    MIN_IN_PLACE_TILE_ROWS = 16
    # A sparse block updates few of its sums but merges all of them, so it needs this many cycles of work per sum.
    SPARSE_BLOCK_WORK_PER_SUM = 80
    # A short pass is split into more blocks than accuracy needs, so that threads can share it, provided that each
    # block has BLOCK_WORK + BLOCK_WORK_PER_SUM * sums_size cycles of work.
    MAX_SHORT_PASS_BLOCKS = 8
    BLOCK_WORK = 30_000
    BLOCK_WORK_PER_SUM = 40
    MAX_SINGLE_BLOCK_WORK = 1_000_000  # a longer pass has at least two blocks
    # Ctrl-C is checked between tiles, so a very wide double-double tile is shortened to about this many cycles.
    MAX_TILE_WORK = 1_500_000_000


cdef struct PassPartition:
    Py_ssize_t ld, sums_size, tile_rows, n_tiles, n_blocks, n_tasks, n_slots, slot_length
    int n_workers
    double work_per_row, rounding_growth


cdef inline void partition_pass(PassPartition* partition, const PassRequest* request, const ColumnLayout* layout,
                                Py_ssize_t n_total_rows, bint loads_features, bint in_place,
                                ExecutionContext context) noexcept nogil:
    cdef Py_ssize_t tile_step = max(request.tile_step, 1), n_rows = n_total_rows // tile_step
    cdef Py_ssize_t block_rows, block_work, min_tile_rows
    cdef double width = layout.n_dense if loads_features else 1
    cdef double entries = layout.entries_per_row if loads_features else 0
    cdef Py_ssize_t n_equations = count_equations(request)
    cdef Py_ssize_t n_matrices = request.needs_matrix * n_equations * (n_equations + 1) // 2
    cdef double n_products = width * width * (n_matrices + (request.basis.data != NULL)
                                              + (request.inverse_cholesky_factor.data != NULL))
    # An empirical estimate, in cycles: loading and vector products, the family's terms, then matrix products.
    partition.work_per_row = (
        2 + (width + 3 * entries) * (1 + 0.2 * request.n_vectors)
        + 12 * (request.kind != MOMENTS) * n_equations
        + (n_products / 16 + min(entries, 30) ** 2 * n_matrices) * (7 if request.use_double_double else 1)
    )
    cdef double work = n_rows * partition.work_per_row
    partition.ld = pad_length(layout.n_columns if layout.scatters and request.n_columns > 1 else request.n_columns)
    partition.ld *= n_equations
    if request.output:
        partition.ld = PAD
    partition.sums_size = get_sums_length(partition.ld, request.needs_matrix)
    partition.tile_rows = layout.tile_rows
    if not n_products:
        min_tile_rows = MIN_IN_PLACE_TILE_ROWS if in_place else MIN_TILE_ROWS
        partition.tile_rows = min(layout.tile_rows, max((SMALL_TILE_DOUBLES // <Py_ssize_t>width) & -32, min_tile_rows))
    if in_place and layout.in_place.columns:
        partition.tile_rows = layout.tile_rows
    if request.use_double_double:
        partition.tile_rows = min(partition.tile_rows,
                                  max(<Py_ssize_t>(MAX_TILE_WORK / partition.work_per_row) & -32, 32))
    partition.n_tiles = (n_total_rows + partition.tile_rows * tile_step - 1) // (partition.tile_rows * tile_step)
    block_rows = BLOCK_ROWS
    if layout.scatters:
        block_work = SPARSE_BLOCK_WORK_PER_SUM * partition.sums_size
        block_rows = max(block_rows, min(<Py_ssize_t>(block_work / partition.work_per_row), n_rows))
    partition.rounding_growth = sqrt(<double>block_rows / BLOCK_ROWS)
    partition.n_blocks = (partition.n_tiles * partition.tile_rows + block_rows - 1) // block_rows
    block_work = BLOCK_WORK + BLOCK_WORK_PER_SUM * partition.sums_size
    partition.n_blocks = max(partition.n_blocks, <Py_ssize_t>min(work / block_work, <double>MAX_SHORT_PASS_BLOCKS))
    if partition.n_blocks > 1 or work > MAX_SINGLE_BLOCK_WORK:
        partition.n_blocks += partition.n_blocks % 2
    partition.n_blocks = max(min(partition.n_blocks, partition.n_tiles), 1)
    if request.kind == CLUSTER_SCORES:
        partition.n_blocks = min(partition.n_blocks, request.n_score_buffers)
    partition.n_tasks = min(partition.n_blocks, MAX_TASKS)
    partition.n_workers = 1
    if partition.n_tasks > 1:
        partition.n_workers = min(context.choose_worker_count(work), <int>partition.n_tasks)
    cdef bint has_low_parts = request.use_double_double or partition.n_blocks > partition.n_tasks
    partition.slot_length = partition.sums_size * (2 if has_low_parts else 1)
    cdef Py_ssize_t slots_per_worker = max(MAX_SLOT_DOUBLES // (partition.n_workers * partition.slot_length), 1)
    partition.n_slots = min(partition.n_tasks, partition.n_workers * slots_per_worker)
