# The inner products of a block of variants with a basis, from which the linear scan and the score test are solved.

from libc.stdint cimport int64_t, uint64_t, uint8_t

from fastreg._engine.arena cimport Arena
from fastreg._engine.thread_pool cimport ExecutionContext, TaskFunction
from fastreg._gwas.genotype_block cimport N_SHIFT_ROWS, GenotypeBlock
from fastreg._simd.genotype_interface cimport GenotypeKernels
from fastreg._simd.interface cimport Columns, LeastSquares, Matrix, PackedCalls, RowSelection, StridedBlock


cdef struct ScanWorkspace:
    # One thread's scratch memory. The columns of `problem` are the null model's, the variant, and the traits.
    void* context
    double* scratch
    double* basis_tile
    double* variant_sums
    int64_t* missing_rows
    LeastSquares problem


cdef struct VariantSummary:
    # Sums over the active rows that have a call, of that call minus `shift`.
    double n_obs, shift, call_sum, shifted_ss
    double weighted_ss  # equal to `shifted_ss` if there are no weights
    const double* inner_products  # one for each column of the basis
    bint is_complete, is_constant


cdef class VariantSums:
    cdef Arena arena
    cdef ExecutionContext context
    cdef GenotypeBlock genotypes
    cdef const GenotypeKernels* kernels
    cdef list serial_contexts  # owns the references that the workspaces borrow
    cdef ScanWorkspace* workspaces
    cdef StridedBlock rows_block
    cdef Matrix rows, gram
    cdef PackedCalls packed_calls
    cdef uint64_t* active_words  # the low bit of each active row's call
    cdef double* band_sums  # indexed by band, variant and slot
    cdef uint8_t* is_dense_batch  # for each batch: whether it has a call other than 0, 1, 2 and missing
    cdef int64_t shift_rows[N_SHIFT_ROWS]
    cdef Py_ssize_t n_samples, n_variants, n_null_params, basis_width, basis_offset, row_width, sums_stride
    cdef Py_ssize_t band_rows, n_bands, variants_per_batch, variants_per_block
    cdef TaskFunction test_variant
    cdef void* scan
    cdef Py_ssize_t first_variant, variants_per_task
    cdef double n_active_rows
    cdef bint is_count_pass
    cdef int n_workers

    cdef int copy_rows(self, const double[:, :] rows) except -1
    cdef void plan_blocks(self) noexcept
    cdef int allocate_workspace(self, ScanWorkspace* workspace, ExecutionContext serial_context) except -1
    cdef Columns pack_rows(self, ScanWorkspace* workspace, RowSelection rows, Py_ssize_t stride) noexcept nogil
    cdef void add_rows_to_gram(self, ScanWorkspace* workspace, RowSelection rows, Matrix gram) noexcept nogil
    cdef void compute_basis_gram(self, ScanWorkspace* workspace) noexcept nogil
    cdef int run_block(self, GenotypeBlock genotypes, Py_ssize_t first_variant, TaskFunction test_variant,
                       void* scan, Py_ssize_t variants_per_task) except -1
    cdef void test_variants(self, Py_ssize_t task, int worker) noexcept nogil
    cdef void sum_band(self, Py_ssize_t task, int worker) noexcept nogil
    cdef void sum_dense_band(self, Py_ssize_t batch_start, RowSelection band, PackedCalls words, Matrix sums,
                             int worker) noexcept nogil
    cdef void add_weighted_squares(self, Columns tile, const double* weight, double* totals) noexcept nogil
    cdef double count_missing_calls(self, PackedCalls words, Py_ssize_t variant, Py_ssize_t first_group) noexcept nogil
    cdef VariantSummary summarize_variant(self, ScanWorkspace* workspace, Py_ssize_t variant) noexcept nogil
    cdef Matrix compute_missing_rows_gram(self, ScanWorkspace* workspace, Py_ssize_t variant) noexcept nogil
    cdef double solve_complete_cases(self, ScanWorkspace* workspace, Py_ssize_t variant,
                                     const VariantSummary* summary) noexcept nogil
