# Includes every kernel, and builds the function table through which the rest of the package calls them.
#
# A function named `*_as` is inlined with compile-time constants for its leading arguments, one loop for each case.

from cpython.pycapsule cimport PyCapsule_New

from fastreg._simd.interface cimport *
from fastreg._simd.tolerances cimport *

include "vector.pxi"
include "double_double.pxi"
include "elementary.pxi"
include "prefetch.pxi"
include "pack.pxi"
include "tile_checks.pxi"
include "gram.pxi"
include "multiply.pxi"
include "in_place.pxi"
include "scatter.pxi"
include "link.pxi"
include "family.pxi"
include "softmax.pxi"
include "response_statistics.pxi"
include "theta.pxi"
include "cholesky.pxi"
include "least_squares.pxi"
include "windows.pxi"
include "woodbury_updates.pxi"
include "genotypes.pxi"
include "fixed_effects.pxi"
include "score_test.pxi"
include "active_set.pxi"
include "model_batch.pxi"

cdef Kernels table
table.lanes = LANES
table.pack_block = pack_block
table.recover_low_parts = recover_low_parts
table.subtract_offset = subtract_offset
table.find_non_finite = find_non_finite
table.zero_inactive_rows = zero_inactive_rows
table.count_active_rows = count_active_rows
table.measure_columns = measure_columns
table.add_gram = add_gram
table.add_gram_and_project = add_gram_and_project
table.add_float32_gram_and_project = add_float32_gram_and_project
table.add_cross_products = add_cross_products
table.add_sparse_gram = add_sparse_gram
table.multiply_sparse = multiply_sparse
table.project_sparse = project_sparse
table.project_sparse_double_double = project_sparse_double_double
table.multiply = multiply
table.project = project
table.multiply_in_place = multiply_in_place
table.project_in_place = project_in_place
table.dot = dot
table.softmax = softmax
table.apply_softmax_hessian = apply_softmax_hessian
table.compute_row_derivatives = compute_row_derivatives
table.apply_inverse_link = apply_inverse_link
table.measure_eta_change = measure_eta_change
table.has_valid_outcomes = has_valid_outcomes
table.compute_loglik_constant = compute_loglik_constant
table.log_of_product = log_of_product
table.sum_of_logs = sum_of_logs
table.add_double_double = add_double_double
table.add_linear_combination = add_linear_combination
table.eliminate_columns = eliminate_columns
table.substitute_rows = substitute_rows
table.prepare_least_squares = prepare_least_squares
table.finish_least_squares = finish_least_squares
table.add_window_row = add_window_row
table.start_woodbury_updates = start_woodbury_updates
table.solve_woodbury_window = solve_woodbury_window
table.encode_calls = encode_calls
table.multiply_calls = multiply_calls
table.mask_missing_calls = mask_missing_calls
table.summarize_calls = summarize_calls

kernels = PyCapsule_New(&table, "fastreg.kernels", NULL)
