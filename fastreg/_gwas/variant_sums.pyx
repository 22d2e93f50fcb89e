"""Each variant's inner products with a basis of covariates and trait residuals, and the solve on its complete cases.

A task sums one band (a range of samples) for one batch (a range of variants), and the bands are added in order. Bands
and batches depend on the shape alone, so the result is bitwise the same for any number of threads.
"""

cimport cython
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport NAN
from libc.stdlib cimport llabs
from libc.string cimport memcpy, memset

from fastreg._engine.cpu_dispatch cimport simd
from fastreg._simd.interface cimport CALL_COUNT_BASE, FLOAT64, PAD, WORD_ROWS, pad_length
from fastreg._solvers.least_squares.cholesky_solver cimport allocate_least_squares, solve_least_squares

from fastreg._engine.cpu_dispatch import get_kernel_table

cdef enum:
    MAX_BAND_ROWS = 4096  # the error bound assumes float64 sums of no more terms than this
    MAX_BATCH_VARIANTS = 2048  # their sums stay in the L2 cache beside the lookup tables
    MIN_BATCH_VARIANTS = 256  # with fewer, building the lookup tables costs more than they save
    BATCH_BYTES = 1 << 24  # the target size of a batch's 2-bit calls
    MIN_SUM_TASKS = 4  # few samples make few bands, and then smaller batches must supply the threads with tasks
    TASKS_PER_WORKER = 2  # the least number in one block
    LOOKUP_TABLE_ENTRIES = 2048  # 256 for each of the 8 bytes of a word of calls
    TILE_ROWS = 256
    TILE_VARIANTS = 256
    TILE_SHORT_SIDE = 64  # a tile of calls is long only along the axis that is contiguous in memory

# Work estimates, which set the number of workers and the interval between polls for cancellation.
cdef enum:
    WORK_PER_SOLVE = 100
    MEAN_PRODUCTS_PER_WORK_UNIT = 8  # before it is known whether the calls are counts
    COUNT_PRODUCTS_PER_WORK_UNIT = 16
    DENSE_PRODUCTS_PER_WORK_UNIT = 4

# The slots that follow a variant's inner products in its row of sums.
cdef enum:
    SUM_SQUARES_SLOT, MISSING_COUNT_SLOT, SHIFT_SLOT

# Weighted rows have this column and the indicator of active rows before their basis.
cdef enum:
    WEIGHT_COLUMN = 1


cdef inline bint has_negative_call(Columns tile, const double* shift) noexcept nogil:
    """Whether tile + shift has a set sign bit. An OR of bits vectorises, which a floating-point minimum does not."""
    cdef uint64_t combined_bits = 0, call_bits = 0
    cdef const double* column
    cdef double call
    cdef Py_ssize_t i, j
    cdef int k
    for j in range(tile.n_columns):
        column = tile.data + j * tile.stride
        # The constant trip count lets the compiler unroll the inner loop.
        for i from 0 <= i < tile.n_rows by WORD_ROWS:
            for k in range(WORD_ROWS):
                call = column[i + k] + shift[j]
                memcpy(&call_bits, &call, sizeof(double))
                combined_bits |= call_bits
    return combined_bits >> 63


cdef void run_sum_task(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    (<VariantSums>task_data).sum_band(task, worker)


cdef void run_test_task(void* task_data, Py_ssize_t task, int worker) noexcept nogil:
    (<VariantSums>task_data).test_variants(task, worker)


@cython.final
cdef class VariantSums:
    """The sums of up to `variants_per_block` of a scan's `n_variants` variants at a time.

    The columns of the basis are 1, `n_null_params` - 1 covariates, and each trait's residuals. `rows` is that basis.
    If `is_weighted`, `rows` is instead 1, the weight, and the basis times the weight. Inactive rows, where a trait or a
    covariate is missing, are 0.
    """

    def __cinit__(self, const double[:, :] rows, Py_ssize_t n_null_params, bint is_weighted, Py_ssize_t n_variants,
                  ExecutionContext context not None):
        self.arena, self.context = Arena(), context
        self.kernels = <const GenotypeKernels*>PyCapsule_GetPointer(get_kernel_table("genotype_kernels"),
                                                                    "fastreg.genotype_kernels")
        self.n_samples, self.row_width, self.n_variants = rows.shape[0], rows.shape[1], n_variants
        self.basis_offset = WEIGHT_COLUMN + 1 if is_weighted else 0
        self.n_null_params, self.basis_width = n_null_params, self.row_width - self.basis_offset
        self.sums_stride = pad_length(self.row_width) + PAD
        if not 0 < n_null_params < self.basis_width:
            raise ValueError(f"expected 0 < n_null_params < {self.basis_width}, the basis's width; got {n_null_params}")
        self.copy_rows(rows)
        self.plan_blocks()
        cdef Py_ssize_t block_size = self.variants_per_block, i
        # A stride of an odd number of cache lines spreads a variant's words over the cache's sets.
        self.packed_calls = PackedCalls(NULL, 0, self.rows_block.n_rows // WORD_ROWS, pad_length(block_size) | PAD)
        self.packed_calls.data = <uint64_t*>self.arena.allocate_doubles(self.packed_calls.n_groups
                                                                        * self.packed_calls.stride)
        self.band_sums = self.arena.allocate_doubles(self.n_bands * block_size * self.sums_stride)
        self.is_dense_batch = <uint8_t*>self.arena.allocate(block_size // self.variants_per_batch + 1)
        self.serial_contexts = [context.create_serial_context(i) for i in range(self.n_workers)]
        self.workspaces = <ScanWorkspace*>self.arena.allocate(self.n_workers * sizeof(ScanWorkspace))
        for i in range(self.n_workers):
            self.allocate_workspace(&self.workspaces[i], self.serial_contexts[i])
        self.gram = Matrix(self.arena.allocate_zeros(2 * self.rows.ld ** 2), self.rows.ld, 0)
        self.compute_basis_gram(self.workspaces)

    cdef int copy_rows(self, const double[:, :] rows) except -1:
        cdef Py_ssize_t n_groups = (self.n_samples + WORD_ROWS - 1) // WORD_ROWS, ld = pad_length(self.row_width)
        cdef Py_ssize_t n_active_rows = 0, n_active_so_far = 0, n_shift_rows = 0, i, j
        for i in range(self.n_samples):
            n_active_rows += rows[i, 0] != 0
        if not n_active_rows:
            raise ValueError(f"expected an active row, but column 0 is 0 in all {self.n_samples} rows")
        self.n_active_rows = n_active_rows
        self.rows = Matrix(self.arena.allocate_zeros(n_groups * WORD_ROWS * ld), ld, 0)
        self.active_words = <uint64_t*>self.arena.allocate_zeros(n_groups)
        for i in range(self.n_samples):
            for j in range(self.row_width):
                self.rows.data[i * ld + j] = rows[i, j]
            (<uint8_t*>self.active_words)[i // 4] |= (rows[i, 0] != 0) << 2 * (i % 4)
            # The shift rows are evenly spaced among the active rows.
            n_active_so_far += rows[i, 0] != 0
            while (n_shift_rows < N_SHIFT_ROWS
                   and 2 * N_SHIFT_ROWS * n_active_so_far > (2 * n_shift_rows + 1) * n_active_rows):
                self.shift_rows[n_shift_rows] = i
                n_shift_rows += 1
        self.rows_block = StridedBlock(<const char*>self.rows.data, 0, n_groups * WORD_ROWS, self.row_width,
                                       ld * sizeof(double), sizeof(double), FLOAT64, sizeof(double), False, NULL, 0, 0,
                                       False, 0)
        return 0

    cdef void plan_blocks(self) noexcept:
        cdef Py_ssize_t n_groups = self.rows_block.n_rows // WORD_ROWS, batch_size, block_size
        self.n_bands = (self.n_samples + MAX_BAND_ROWS - 1) // MAX_BAND_ROWS
        # An even number of bands divides equally between two threads.
        self.n_bands += self.n_bands % 2 if self.n_bands > 1 else 0
        self.band_rows = (n_groups + self.n_bands - 1) // self.n_bands * WORD_ROWS
        self.n_bands = (self.n_samples + self.band_rows - 1) // self.band_rows
        batch_size = min(max(pad_length(BATCH_BYTES // (8 * n_groups)), MIN_BATCH_VARIANTS), MAX_BATCH_VARIANTS)
        batch_size = min(batch_size,
                         max(pad_length(self.n_variants * self.n_bands // MIN_SUM_TASKS + 1), MIN_BATCH_VARIANTS))
        self.n_workers = self.context.choose_worker_count(<double>self.n_variants * (
            self.n_samples * (1 + self.row_width / <double>MEAN_PRODUCTS_PER_WORK_UNIT) + <double>WORK_PER_SOLVE
        ))
        block_size = batch_size * ((TASKS_PER_WORKER * self.n_workers + self.n_bands - 1) // self.n_bands)
        self.variants_per_batch, self.variants_per_block = batch_size, max(min(block_size, self.n_variants), 1)

    cdef int allocate_workspace(self, ScanWorkspace* workspace, ExecutionContext serial_context) except -1:
        cdef Py_ssize_t ld = self.rows.ld, stride = TILE_ROWS + PAD
        workspace.context = <void*>serial_context
        workspace.scratch = self.arena.allocate_doubles(max(
            (LOOKUP_TABLE_ENTRIES + min(self.variants_per_batch, self.variants_per_block)) * 4 * simd.lanes,
            max(TILE_VARIANTS * (TILE_SHORT_SIDE + PAD), TILE_SHORT_SIDE * stride),
        ))
        workspace.basis_tile = self.arena.allocate_zeros((ld + PAD) * stride)
        workspace.variant_sums = self.arena.allocate_doubles(self.sums_stride)
        workspace.missing_rows = <int64_t*>self.arena.allocate((TILE_ROWS + WORD_ROWS) * sizeof(int64_t))
        workspace.problem = allocate_least_squares(self.n_null_params + 1, self.basis_width - self.n_null_params, False,
                                                   self.arena)
        workspace.problem.gram = Matrix(self.arena.allocate_zeros(2 * (ld + PAD) ** 2), ld + PAD, 0)
        workspace.problem.shift = workspace.problem.roundoff = self.arena.allocate_zeros(ld + PAD)
        workspace.problem.n_obs = workspace.problem.gram.data
        workspace.problem.intercept = True
        return 0

    cdef Columns pack_rows(self, ScanWorkspace* workspace, RowSelection rows, Py_ssize_t stride) noexcept nogil:
        cdef Columns tile = Columns(workspace.basis_tile, self.row_width, pad_length(rows.n_rows), stride, 0)
        cdef Py_ssize_t i, j
        simd.pack_block(&self.rows_block, rows, NULL, tile.data, tile.stride, NULL)
        for j in range(self.row_width):
            for i in range(rows.n_rows, tile.n_rows):
                tile.data[j * tile.stride + i] = 0
        return tile

    cdef void add_rows_to_gram(self, ScanWorkspace* workspace, RowSelection rows, Matrix gram) noexcept nogil:
        cdef Columns tile = self.pack_rows(workspace, rows, TILE_ROWS + PAD)
        cdef double* weight = tile.data + WEIGHT_COLUMN * tile.stride if self.basis_offset else NULL
        cdef Py_ssize_t i
        # Both factors of a product include the weight, so one is divided out.
        for i in range(tile.n_rows if weight else 0):
            weight[i] = 1 / weight[i] if weight[i] else 0
        tile.data, tile.n_columns = tile.data + self.basis_offset * tile.stride, self.basis_width
        simd.add_gram(tile, weight, workspace.scratch, gram, NULL)

    cdef void compute_basis_gram(self, ScanWorkspace* workspace) noexcept nogil:
        cdef Matrix tile_gram = Matrix(workspace.problem.gram.data, self.gram.ld, 0)
        cdef Py_ssize_t n_entries = tile_gram.ld * tile_gram.ld, first_row
        for first_row from 0 <= first_row < self.n_samples by TILE_ROWS:
            memset(tile_gram.data, 0, n_entries * sizeof(double))
            self.add_rows_to_gram(
                workspace, RowSelection(first_row, min(<Py_ssize_t>TILE_ROWS, self.n_samples - first_row), NULL),
                tile_gram,
            )
            simd.add_double_double(self.gram.data, self.gram.data + n_entries, tile_gram.data, NULL, n_entries)

    cdef int run_block(self, GenotypeBlock genotypes, Py_ssize_t first_variant, TaskFunction test_variant,
                       void* scan, Py_ssize_t variants_per_task) except -1:
        """Sum `genotypes`, and call test_variant(scan, variant, worker) for each index in that block."""
        cdef Py_ssize_t n_variants = genotypes.n_variants, max_first_variant = self.n_variants - n_variants
        cdef Py_ssize_t n_batches = (n_variants + self.variants_per_batch - 1) // self.variants_per_batch
        if (genotypes.n_samples != self.n_samples or not 0 < n_variants <= self.variants_per_block
                or not 0 <= first_variant <= max_first_variant):
            raise ValueError(
                f"expected genotypes with {self.n_samples} samples and 1 to {self.variants_per_block} variants, and "
                f"0 <= first_variant <= {max_first_variant}; got {genotypes.n_samples}, {n_variants} and "
                f"{first_variant}"
            )
        self.genotypes, self.first_variant = genotypes, first_variant
        self.test_variant, self.scan, self.variants_per_task = test_variant, scan, variants_per_task
        with nogil:
            memset(self.is_dense_batch, 0, n_batches)
            self.is_count_pass = True
            self.context.run_tasks(run_sum_task, <void*>self, n_batches * self.n_bands, self.n_workers)
            self.is_count_pass = False
            self.context.run_tasks(run_sum_task, <void*>self, n_batches * self.n_bands, self.n_workers)
            self.context.run_tasks(run_test_task, <void*>self, (n_variants - 1) // variants_per_task + 1,
                                   self.n_workers)
        self.context.check_status()
        return 0

    cdef void test_variants(self, Py_ssize_t task, int worker) noexcept nogil:
        cdef Py_ssize_t start = task * self.variants_per_task, variant
        for variant in range(start, min(start + self.variants_per_task, self.genotypes.n_variants)):
            self.test_variant(self.scan, variant, worker)
        self.context.poll_cancellation(worker, self.variants_per_task * self.n_samples)

    cdef void sum_band(self, Py_ssize_t task, int worker) noexcept nogil:
        """The first pass sums each band as 2-bit counts. The second sums in float64 each batch where that failed."""
        cdef Py_ssize_t batch = task // self.n_bands, band = task % self.n_bands
        cdef Py_ssize_t batch_start = batch * self.variants_per_batch, first_row = band * self.band_rows, j
        cdef StridedBlock block = self.genotypes.slice_variants(
            batch_start, min(self.variants_per_batch, self.genotypes.n_variants - batch_start),
        )
        cdef RowSelection rows = RowSelection(first_row, min(self.band_rows, self.n_samples - first_row), NULL)
        cdef PackedCalls words = PackedCalls(
            self.packed_calls.data + rows.start // WORD_ROWS * self.packed_calls.stride + batch_start,
            block.n_columns, (rows.n_rows + WORD_ROWS - 1) // WORD_ROWS, self.packed_calls.stride,
        )
        cdef Matrix sums = Matrix(self.band_sums + (band * self.variants_per_block + batch_start) * self.sums_stride,
                                  self.sums_stride, 0)
        cdef double* row
        cdef uint64_t packed_counts, n_ones, n_twos
        if not self.is_count_pass:
            if self.is_dense_batch[batch]:
                self.sum_dense_band(batch_start, rows, words, sums, worker)
            return
        if not simd.encode_calls(&block, self.genotypes.is_bed, rows, words):
            self.is_dense_batch[batch] = True
            return
        (self.kernels.multiply_calls_and_squares if self.basis_offset else simd.multiply_calls)(
            words, Matrix(self.rows.data + rows.start * self.rows.ld, self.rows.ld, 0), self.row_width,
            self.workspaces[worker].scratch, sums,
        )
        for j in range(block.n_columns):
            row = sums.data + j * sums.ld
            # The three digits of column 0 count the calls that are 1, 2 and missing.
            packed_counts = <uint64_t>row[0]
            n_ones, n_twos = packed_counts % CALL_COUNT_BASE, packed_counts // CALL_COUNT_BASE % CALL_COUNT_BASE
            row[0] = n_ones + 2 * n_twos
            row += self.rows.ld
            row[<int>SUM_SQUARES_SLOT] = n_ones + 4 * n_twos
            row[<int>MISSING_COUNT_SLOT] = packed_counts // CALL_COUNT_BASE // CALL_COUNT_BASE
            row[<int>SHIFT_SLOT] = 0
        self.context.poll_cancellation(
            worker, <double>rows.n_rows * block.n_columns * self.row_width / <double>COUNT_PRODUCTS_PER_WORK_UNIT,
        )

    cdef void sum_dense_band(self, Py_ssize_t batch_start, RowSelection band, PackedCalls words, Matrix sums,
                             int worker) noexcept nogil:
        """Sum shifted calls in float64. `words` marks only the missing calls."""
        cdef ScanWorkspace* workspace = &self.workspaces[worker]
        cdef double shift[TILE_VARIANTS]
        cdef double shifted_missing_value[TILE_VARIANTS]
        cdef double sum_squares[TILE_VARIANTS]
        cdef double weighted_squares[TILE_VARIANTS]
        cdef bint is_sample_major = llabs(self.genotypes.block.column_stride) < llabs(self.genotypes.block.row_stride)
        cdef Py_ssize_t tile_height = TILE_SHORT_SIDE if is_sample_major else TILE_ROWS
        cdef Py_ssize_t tile_width = TILE_VARIANTS if is_sample_major else TILE_SHORT_SIDE
        # The hardware prefetcher follows only a few rows at once.
        cdef Py_ssize_t rows_per_pack = PAD if is_sample_major and words.n_variants > TILE_SHORT_SIDE else tile_height
        cdef Columns basis, tile = Columns(workspace.scratch, 0, 0, tile_height + PAD, 0)
        cdef StridedBlock block
        cdef PackedCalls missing_flags = words
        cdef Py_ssize_t tile_start, row, n_rows, i, j
        cdef double* slots
        memset(sums.data, 0, words.n_variants * sums.ld * sizeof(double))
        for tile_start from 0 <= tile_start < words.n_variants by tile_width:
            tile.n_columns = min(tile_width, words.n_variants - tile_start)
            block = self.genotypes.slice_variants(batch_start + tile_start, tile.n_columns)
            self.genotypes.choose_shifts(&block, &self.shift_rows[0], tile.data, shift)
            for j in range(tile.n_columns):
                shifted_missing_value[j] = self.genotypes.missing_value - shift[j]
                sum_squares[j] = 0
            memset(weighted_squares, 0, sizeof(weighted_squares))
            for row from 0 <= row < band.n_rows by tile_height:
                n_rows = min(tile_height, band.n_rows - row)
                tile.n_rows = (n_rows + WORD_ROWS - 1) & -WORD_ROWS
                basis = self.pack_rows(workspace, RowSelection(band.start + row, tile.n_rows, NULL), tile.stride)
                for i from 0 <= i < n_rows by rows_per_pack:
                    simd.pack_block(&block, RowSelection(band.start + row + i, min(rows_per_pack, n_rows - i), NULL),
                                    shift, tile.data + i, tile.stride, NULL)
                for j in range(tile.n_columns if n_rows < tile.n_rows else 0):
                    memset(tile.data + j * tile.stride + n_rows, 0, (tile.n_rows - n_rows) * sizeof(double))
                missing_flags.data = words.data + row // WORD_ROWS * words.stride + tile_start
                simd.mask_missing_calls(tile, basis.data, shifted_missing_value, sum_squares, missing_flags)
                if not self.genotypes.may_have_negative_calls and has_negative_call(tile, shift):
                    self.genotypes.may_have_negative_calls = True
                simd.add_cross_products(basis, tile, 1, Matrix(sums.data + tile_start * sums.ld, sums.ld, 0))
                if self.basis_offset:
                    self.add_weighted_squares(tile, basis.data + WEIGHT_COLUMN * basis.stride, weighted_squares)
            for j in range(tile.n_columns):
                if self.basis_offset:
                    sums.data[(tile_start + j) * sums.ld + <int>WEIGHT_COLUMN] = weighted_squares[j]
                slots = sums.data + (tile_start + j) * sums.ld + self.rows.ld
                slots[<int>SUM_SQUARES_SLOT] = sum_squares[j]
                slots[<int>MISSING_COUNT_SLOT] = self.count_missing_calls(words, tile_start + j,
                                                                          band.start // WORD_ROWS)
                slots[<int>SHIFT_SLOT] = shift[j]
            if not self.context.poll_cancellation(
                worker, <double>band.n_rows * tile.n_columns * self.row_width / <double>DENSE_PRODUCTS_PER_WORK_UNIT,
            ):
                return

    cdef void add_weighted_squares(self, Columns tile, const double* weight, double* totals) noexcept nogil:
        """totals[j] += sum(weight * tile[j]^2). This overwrites `tile`."""
        cdef double* column
        cdef Py_ssize_t i, j
        for j in range(tile.n_columns):
            column = tile.data + j * tile.stride
            for i in range(tile.n_rows):
                column[i] *= column[i]
        simd.project(tile, weight, totals, NULL)

    cdef double count_missing_calls(self, PackedCalls words, Py_ssize_t variant, Py_ssize_t first_group) noexcept nogil:
        """The number of active rows that `words`, which start at the scan's `first_group`, mark as missing."""
        cdef Py_ssize_t n_missing = 0, group
        cdef uint64_t word
        for group in range(words.n_groups):
            word = words.data[group * words.stride + variant] & self.active_words[first_group + group]
            while word:
                word &= word - 1
                n_missing += 1
        return n_missing

    cdef VariantSummary summarize_variant(self, ScanWorkspace* workspace, Py_ssize_t variant) noexcept nogil:
        """Add the bands of `variant`, an index in the current block."""
        cdef double* totals = workspace.variant_sums
        cdef const double* slots = totals + self.rows.ld
        cdef const double* sums
        cdef Py_ssize_t band, j
        memcpy(totals, self.band_sums + variant * self.sums_stride, self.sums_stride * sizeof(double))
        for band in range(1, self.n_bands):
            sums = self.band_sums + (band * self.variants_per_block + variant) * self.sums_stride
            for j in range(self.row_width):
                totals[j] += sums[j]
            for j in range(self.rows.ld, self.rows.ld + <int>SHIFT_SLOT):
                totals[j] += sums[j]
        cdef double n_obs = self.n_active_rows - slots[<int>MISSING_COUNT_SLOT]
        cdef double shifted_ss = slots[<int>SUM_SQUARES_SLOT]
        cdef bint is_constant = shifted_ss == 0 or (
            n_obs * shifted_ss == totals[0] * totals[0] and not self.is_dense_batch[variant // self.variants_per_batch]
        )
        return VariantSummary(
            n_obs, slots[<int>SHIFT_SLOT], totals[0], shifted_ss,
            totals[<int>WEIGHT_COLUMN] if self.basis_offset else shifted_ss, totals + self.basis_offset,
            n_obs == self.n_active_rows, is_constant,
        )

    cdef Matrix compute_missing_rows_gram(self, ScanWorkspace* workspace, Py_ssize_t variant) noexcept nogil:
        """Return the Gram matrix of the basis over the rows in which the call of `variant` is missing.

        For a negative `variant` it is 0.
        """
        cdef Matrix gram = Matrix(workspace.problem.gram.data + workspace.problem.gram.ld ** 2, self.gram.ld, 0)
        cdef Py_ssize_t n_buffered_rows = 0, group, first_row
        cdef uint64_t word
        cdef uint8_t missing_bits
        cdef int k, i
        memset(gram.data, 0, gram.ld * gram.ld * sizeof(double))
        for group in range(self.packed_calls.n_groups if variant >= 0 else 0):
            word = self.packed_calls.data[group * self.packed_calls.stride + variant]
            # A missing call has both of its bits set. Keep the lower one.
            word &= (word >> 1) & <uint64_t>0x5555555555555555
            for k in range(8 if word else 0):
                missing_bits = (<uint8_t*>&word)[k]
                first_row = group * WORD_ROWS + 4 * k
                for i in range(4):
                    workspace.missing_rows[n_buffered_rows] = first_row + i
                    n_buffered_rows += missing_bits >> 2 * i & 1
            if n_buffered_rows > TILE_ROWS - WORD_ROWS or (n_buffered_rows and group == self.packed_calls.n_groups - 1):
                self.add_rows_to_gram(workspace, RowSelection(0, n_buffered_rows, workspace.missing_rows), gram)
                n_buffered_rows = 0
        return gram

    cdef double solve_complete_cases(self, ScanWorkspace* workspace, Py_ssize_t variant,
                                     const VariantSummary* summary) noexcept nogil:
        """Solve `workspace.problem` from the basis's Gram matrix minus that of the rows where `variant` is missing.

        Return the factor by which the subtraction amplifies relative errors, or NaN if the system is rank deficient.
        """
        cdef Matrix gram = workspace.problem.gram, missing_gram = self.compute_missing_rows_gram(workspace, variant)
        cdef Py_ssize_t variant_index = self.n_null_params, i, j
        cdef double full_ss, remaining_ss, cancellation = 1
        cdef double min_remaining_fraction = 1e-30  # keeps the ratio finite and positive if everything cancels
        cdef double* row
        for i in range(self.basis_width):
            row = gram.data + (i + (i >= variant_index)) * gram.ld
            for j in range(min(i, variant_index)):
                row[j] = self.gram.data[i * self.gram.ld + j] - missing_gram.data[i * missing_gram.ld + j]
            full_ss = self.gram.data[i * self.gram.ld + i]
            remaining_ss = row[i + (i >= variant_index)] = full_ss - missing_gram.data[i * missing_gram.ld + i]
            if full_ss:
                cancellation = max(cancellation, full_ss / max(remaining_ss, min_remaining_fraction * full_ss))
            if i >= variant_index:
                row[variant_index] = summary.inner_products[i]
        row = gram.data + variant_index * gram.ld
        memcpy(row, summary.inner_products, variant_index * sizeof(double))
        row[variant_index] = summary.weighted_ss
        solve_least_squares(&workspace.problem, False, <ExecutionContext>workspace.context)
        return cancellation if workspace.problem.rank[0] == variant_index + 1 else NAN
