"""Solve chunks of windows, one in each SIMD lane. window_solver.pyx describes the sums that make up a window.

Any number of rows may leave a window of a duration. Each lane then selects its own suffix sum or, for Woodbury
updates, takes extra steps that have no window.
"""

cimport cython
from libc.math cimport fabs, fma
from libc.string cimport memset

from fastreg._batch.prediction_records cimport StridedVector, needs_center
from fastreg._batch.result_buffer cimport OUT_OF_RANGE, PENDING
from fastreg._batch.window_bounds cimport get_row_index, get_window_start, select_positions
from fastreg._batch.window_chunks cimport MAX_CHUNK_WINDOWS, MAX_LEAVING_ROWS, count_max_leaving_rows
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.reductions cimport N_ACTIVE, SumsView, view_sums
from fastreg._engine.table cimport Table
from fastreg._engine.tile cimport LoadOptions, allocate_tile, load_tile, plan_layout
from fastreg._model.fit_status cimport STATUS_TOO_FEW_ROWS
from fastreg._simd.interface cimport Columns, WindowRowUpdate, pad_length
from fastreg._simd.tolerances cimport MAX_SAFE_SQUARE, MIN_SAFE_SQUARE
from fastreg._solvers.least_squares.cholesky_solver cimport allocate_least_squares, solve_least_squares
from fastreg._solvers.least_squares.gram_accuracy cimport is_gram_sufficient

# Indices into `matrices`. SHARED_MATRIX + k also includes the last k leaving rows.
cdef enum:
    PREFIX_MATRIX, WINDOW_MATRIX, SHARED_MATRIX

cdef enum:
    # Rows are added one at a time, which rounds more often than the Gram kernel does.
    ROW_UPDATE_EPSILON_MULTIPLE = 2


cdef inline double compute_residual(StridedVector row, StridedVector params, Py_ssize_t n_params,
                                    Py_ssize_t target) noexcept nogil:
    """Return y - X b without the intercept, for a `row` of [1, X, y]."""
    cdef double residual = row.data[(n_params + target) * row.stride]
    cdef Py_ssize_t j
    for j in range(1, n_params):
        residual -= row.data[j * row.stride] * params.data[j * params.stride]
    return residual


@cython.final
cdef class ChunkSolver:
    """Queues chunks until every lane has one. The caller sets `shift` and `roundoff` before it queues a chunk."""

    def __cinit__(self, Table table, ExecutionContext context, BatchResultBuffer results, spec):
        cdef Py_ssize_t n_columns = 1 + table.view.width + table.view.n_targets, lanes = simd.lanes
        self.results = results
        self.records = results.create_record_list()
        self.context = context
        self.arena = Arena()
        self.n_columns = n_columns
        self.lanes = lanes
        self.has_frequency_weights = spec.has_frequency_weights
        plan_layout(&self.layout, &table.view, False, self.arena)
        allocate_tile(&self.tile, &self.layout, True, self.arena)
        self.shift = self.arena.allocate_zeros(4 * n_columns)
        self.roundoff = self.shift + n_columns
        self.lane_shifts = self.arena.allocate_zeros(n_columns * lanes)
        self.problem = allocate_least_squares(1 + table.view.width, table.view.n_targets, True, self.arena)
        self.problem.shift = self.lane_shifts
        self.problem.roundoff = self.roundoff
        self.problem.intercept = spec.intercept
        self.problem.l2 = spec.penalty.l2
        self.base_epsilon = self.problem.epsilon * ROW_UPDATE_EPSILON_MULTIPLE
        self.rounding_growth = 1

    cdef int allocate_buffers(self, WindowConfig config) except -1:
        cdef Py_ssize_t n_columns = self.n_columns, lanes = self.lanes, chunk_windows = config.max_chunk_windows
        cdef Py_ssize_t n_leaving = count_max_leaving_rows(&config), n_entries = chunk_windows * lanes
        cdef Py_ssize_t n_matrices = SHARED_MATRIX + 1 if config.use_woodbury else 2 * (SHARED_MATRIX + 1 + n_leaving)
        if not 1 <= chunk_windows <= MAX_CHUNK_WINDOWS:
            raise ValueError(f"max_chunk_windows={chunk_windows} must be from 1 to {MAX_CHUNK_WINDOWS}")
        self.config, self.max_leaving_rows = config, n_leaving
        self.window_rows = <Py_ssize_t*>self.arena.allocate(2 * n_entries * sizeof(Py_ssize_t))
        self.first_slots = self.window_rows + n_entries
        self.lane_factors = <WindowFactors*>self.arena.allocate(n_entries * sizeof(WindowFactors))
        self.entering = self.arena.allocate_doubles(2 * chunk_windows * (n_columns + 1) * lanes)
        self.leaving = self.arena.allocate_doubles(2 * n_leaving * (n_columns + 1) * lanes)
        self.matrices = self.arena.allocate_doubles(n_matrices * (n_columns * n_columns + 1) * lanes)
        if config.use_woodbury:
            self.woodbury.problem = &self.problem
            self.woodbury.leaving = self.get_row(self.leaving, 0)
            self.woodbury.entering = self.get_row(self.entering, 0)
            self.woodbury.squares = self.arena.allocate_doubles((n_columns + 2) * lanes)
            self.woodbury.n_rows = self.woodbury.squares + n_columns * lanes
            self.woodbury.total_weight = self.woodbury.n_rows + lanes
            # Two copies of the unshared rows, and 8 WoodburyNodes whose heights halve, except for the result rows.
            self.woodbury.scratch = self.arena.allocate_doubles(
                (10 * chunk_windows + 8 * (self.results.n_targets + 4)) * (2 * chunk_windows + n_columns) * lanes
            )
        return 0

    cdef inline Matrix get_matrix(self, Py_ssize_t index) noexcept nogil:
        cdef Py_ssize_t plane_size = self.n_columns * self.n_columns + 1
        cdef Py_ssize_t low_offset = plane_size if self.use_double_double else 0
        return Matrix(self.matrices + index * (plane_size + low_offset) * self.lanes, self.n_columns, low_offset)

    cdef inline Matrix get_row(self, double* rows, Py_ssize_t step) noexcept nogil:
        cdef Py_ssize_t plane_size = self.n_columns + 1, low_offset = plane_size if self.use_double_double else 0
        return Matrix(rows + step * (plane_size + low_offset) * self.lanes, plane_size, low_offset)

    cdef void clear_lanes(self) noexcept nogil:
        cdef size_t row_bytes = (self.get_row(self.entering, 1).data - self.entering) * sizeof(double)
        memset(self.entering, 0, self.config.max_chunk_windows * row_bytes)
        memset(self.leaving, 0, self.n_leaving_slots * row_bytes)
        memset(self.window_rows, -1, self.config.max_chunk_windows * self.lanes * sizeof(Py_ssize_t))
        self.n_lanes_used = self.n_leaving_slots = 0
        self.problem.epsilon = self.base_epsilon

    cdef void load_rows(self, double* rows, Py_ssize_t start, Py_ssize_t stop, const Py_ssize_t* slots) noexcept nogil:
        """Copy the shifted rows at positions [start, stop) into their `slots` in the next free lane of `rows`."""
        cdef Tile* tile = &self.tile
        cdef Py_ssize_t n_columns = self.n_columns, lanes = self.lanes, n_targets = self.results.n_targets, i, j
        if stop - start > self.layout.tile_rows:
            self.load_rows(rows, start + self.layout.tile_rows, stop, slots + self.layout.tile_rows)
            stop = start + self.layout.tile_rows
        if start == stop:
            return
        load_tile(tile, &self.layout, select_positions(&self.config, start, stop),
                  LoadOptions(self.shift, True, self.use_double_double, tile.offset != NULL))
        cdef Columns x = tile.x
        if self.use_double_double:
            simd.recover_low_parts(x, self.shift)
        if tile.offset:
            simd.subtract_offset(Columns(x.data + (n_columns - n_targets) * x.stride, n_targets, x.n_rows, x.stride,
                                         x.low_offset), tile.offset, x.data, self.shift + n_columns - n_targets)
        self.may_have_invalid_value |= tile.has_invalid_value
        cdef Matrix row
        for i in range(stop - start):
            row = self.get_row(rows, slots[i])
            row.data += self.n_lanes_used
            row.data[n_columns * lanes] = tile.weight[i]
            for j in range(n_columns):
                row.data[j * lanes] = x.data[j * x.stride + i]
            for j in range(n_columns if row.low_offset else 0):
                row.data[(row.low_offset + j) * lanes] = x.data[x.low_offset + j * x.stride + i]

    cdef void assign_steps(self, WindowRange chunk, Py_ssize_t run_start) noexcept nogil:
        """Load the unshared rows of `chunk` into the next free lane, and give each window a step.

        A window has the entering rows up to its step, and the leaving rows from its first slot. That slot is its step,
        except in a direct solve of windows of a duration.
        """
        cdef WindowConfig config = self.config
        cdef Py_ssize_t[MAX_CHUNK_WINDOWS] steps
        cdef Py_ssize_t[MAX_LEAVING_ROWS] slots
        cdef Py_ssize_t first = get_window_start(&config, chunk, chunk.start), n_windows = chunk.stop - chunk.start
        cdef Py_ssize_t n_leaving = get_window_start(&config, chunk, chunk.stop - 1) - first
        cdef Py_ssize_t lane = self.n_lanes_used, lanes = self.lanes, n_assigned = 0, step, i
        cdef Py_ssize_t first_slot = 0 if config.starts else n_windows - 1 - n_leaving
        for i in range(n_windows):
            steps[i] = i
        for i in range(n_leaving):
            slots[i] = first_slot + i
        if config.starts and config.use_woodbury:
            for i in range(1, n_windows):
                step = steps[i - 1]
                while n_assigned < config.starts[chunk.start + i] - first:
                    slots[n_assigned] = step
                    n_assigned += 1
                    step += 1
                steps[i] = max(step, steps[i - 1] + 1)
        elif config.starts:
            for i in range(n_windows):
                self.first_slots[i * lanes + lane] = config.starts[chunk.start + i] - first
        for i in range(n_windows):
            self.window_rows[steps[i] * lanes + lane] = get_row_index(&config, chunk.start + i)
        for i in range(n_windows if self.run_factors else 0):
            self.lane_factors[i * lanes + lane] = self.run_factors[chunk.start - run_start + i]
        self.lane_steps[lane] = steps[n_windows - 1] + 1
        if n_leaving:
            self.n_leaving_slots = max(self.n_leaving_slots, slots[n_leaving - 1] + 1)
        self.load_rows(self.entering, chunk.start, chunk.stop, steps)
        self.load_rows(self.leaving, first, first + n_leaving, slots)

    cdef void enqueue_chunk(self, WindowRange chunk, Py_ssize_t run_start, double* shared_sums) noexcept nogil:
        """Assign the next lane to `chunk`, whose shared rows are summed in `shared_sums`. Fit if no lane is left."""
        cdef Py_ssize_t n_columns = self.n_columns, lanes = self.lanes, lane = self.n_lanes_used, i, j
        cdef SumsView sums = view_sums(shared_sums, pad_length(n_columns), True)
        cdef Matrix gram = sums.matrix, batch = self.get_matrix(SHARED_MATRIX)
        cdef double* destination
        for i in range(n_columns):
            self.lane_shifts[i * lanes + lane] = self.shift[i]
            destination = batch.data + i * n_columns * lanes + lane
            for j in range(i + 1):
                destination[j * lanes] = gram.data[i * gram.ld + j]
            for j in range(i + 1 if batch.low_offset else 0):
                destination[(batch.low_offset + j) * lanes] = gram.data[gram.low_offset + i * gram.ld + j]
        batch.data[n_columns * n_columns * lanes + lane] = sums.totals[<int>N_ACTIVE]
        self.assign_steps(chunk, run_start)
        self.problem.epsilon = max(self.problem.epsilon, self.base_epsilon * self.rounding_growth)
        self.n_lanes_used += 1
        if self.n_lanes_used == lanes:
            self.fit_queued_chunks()

    cdef void fit_queued_chunks(self) noexcept nogil:
        cdef Py_ssize_t n_steps = 0, lane
        for lane in range(self.n_lanes_used):
            n_steps = max(n_steps, self.lane_steps[lane])
        if n_steps and self.config.use_woodbury:
            self.solve_chunks_by_woodbury(n_steps)
        elif n_steps:
            self.solve_chunks_directly(n_steps)
        self.clear_lanes()

    cdef void solve_chunks_by_woodbury(self, Py_ssize_t n_steps) noexcept nogil:
        cdef Py_ssize_t n_columns = self.n_columns, step, lane, j
        self.problem.gram = self.get_matrix(SHARED_MATRIX)
        self.problem.n_obs = self.problem.gram.data + (
            0 if self.has_frequency_weights else n_columns * n_columns * self.lanes
        )
        solve_least_squares(&self.problem, False, self.context)
        self.problem.n_obs = self.woodbury.total_weight if self.has_frequency_weights else self.woodbury.n_rows
        self.woodbury.n_windows = n_steps
        simd.start_woodbury_updates(&self.woodbury)
        for step in range(n_steps):
            if self.run_factors:
                self.normalize_weights(step)
            simd.solve_woodbury_window(&self.woodbury, step)
            self.record_windows(step, self.woodbury.n_rows)
        self.context.poll_cancellation(0, n_columns * n_columns * n_columns)
        for lane in range(self.n_lanes_used):
            for j in range(n_columns):
                self.may_have_invalid_value |= not self.woodbury.squares[j * self.lanes + lane] < MAX_SAFE_SQUARE

    cdef void solve_chunks_directly(self, Py_ssize_t n_steps) noexcept nogil:
        cdef Matrix prefix = self.get_matrix(PREFIX_MATRIX), window = self.get_matrix(WINDOW_MATRIX)
        cdef Matrix null_matrix = Matrix(NULL, 0, 0), suffix
        cdef double* n_rows = window.data + self.n_columns * self.n_columns * self.lanes
        cdef Py_ssize_t n_slots = self.n_leaving_slots, step, lane, j
        cdef WindowRowUpdate row_update
        self.problem.gram = window
        self.problem.n_obs = window.data if self.has_frequency_weights else n_rows
        for step in range(n_slots):
            row_update = WindowRowUpdate(self.get_row(self.leaving, n_slots - 1 - step),
                                         self.get_matrix(SHARED_MATRIX + step),
                                         self.get_matrix(SHARED_MATRIX + step + 1), null_matrix, null_matrix)
            simd.add_window_row(&row_update)
        memset(prefix.data, 0, <char*>self.get_matrix(PREFIX_MATRIX + 1).data - <char*>prefix.data)
        for step in range(n_steps):
            suffix = (self.select_suffixes(step) if self.config.starts and n_slots
                      else self.get_matrix(SHARED_MATRIX + max(n_slots - step, 0)))
            row_update = WindowRowUpdate(self.get_row(self.entering, step), prefix, prefix, suffix, window)
            simd.add_window_row(&row_update)
            if self.run_factors:
                self.normalize_weights(step)
            self.record_windows(step, n_rows)
            if not self.context.poll_cancellation(0, self.n_columns * self.n_columns * self.n_columns):
                break
        # Every row enters once, so this detects any invalid value, even in rows for which no window is solved.
        for lane in range(self.n_lanes_used):
            for j in range(self.n_columns):
                self.may_have_invalid_value |= (
                    not prefix.data[j * (self.n_columns + 1) * self.lanes + lane] < MAX_SAFE_SQUARE
                )

    cdef Matrix select_suffixes(self, Py_ssize_t step) noexcept nogil:
        """Return each lane's sum of the shared and the leaving rows at `step`. This overwrites WINDOW_MATRIX."""
        cdef Py_ssize_t n_columns = self.n_columns, lanes = self.lanes, last = SHARED_MATRIX + self.n_leaving_slots
        cdef Matrix window = self.get_matrix(WINDOW_MATRIX)
        cdef const double* source
        cdef double* destination
        cdef Py_ssize_t lane, part, offset, i, j
        for lane in range(self.n_lanes_used):
            if step >= self.lane_steps[lane]:
                continue
            for part in range(1 + self.use_double_double):
                offset = part * window.low_offset * lanes + lane
                source = self.get_matrix(last - self.first_slots[step * lanes + lane]).data + offset
                destination = window.data + offset
                for i in range(n_columns):
                    for j in range(i * n_columns, i * n_columns + i + 1):
                        destination[j * lanes] = source[j * lanes]
                destination[n_columns * n_columns * lanes] = source[n_columns * n_columns * lanes]
        return window

    cdef void normalize_weights(self, Py_ssize_t step) noexcept nogil:
        """Set the effective sample sizes at `step`. A penalty also needs the newest row to have the weight 1."""
        cdef Matrix gram = self.problem.gram
        cdef Py_ssize_t lanes = self.lanes, low_offset = gram.low_offset * lanes, lane, i, j
        cdef WindowFactors* factors
        cdef double* entry
        cdef double scale, product
        self.problem.n_obs = self.lane_n_obs
        for lane in range(self.n_lanes_used):
            if step >= self.lane_steps[lane]:
                continue
            factors = &self.lane_factors[step * lanes + lane]
            self.lane_n_obs[lane] = factors.n_obs
            if not self.problem.l2:
                continue
            scale = 1 / factors.newest_weight
            factors.weight_scale *= factors.newest_weight
            for i in range(self.n_columns):
                for j in range(i + 1):
                    entry = gram.data + (i * gram.ld + j) * lanes + lane
                    product = scale * entry[0]
                    if low_offset:
                        entry[low_offset] = fma(scale, entry[0], -product) + scale * entry[low_offset]
                    entry[0] = product

    cdef bint is_in_safe_range(self, Matrix gram, Py_ssize_t lane) noexcept nogil:
        cdef double square
        cdef Py_ssize_t j
        for j in range(self.n_columns):
            square = fabs(gram.data[j * (self.n_columns + 1) * self.lanes + lane])
            if not square < MAX_SAFE_SQUARE or 0 < square < MIN_SAFE_SQUARE:
                return False
        return not self.has_underflow

    cdef void record_woodbury_centers(self, Py_ssize_t row, Py_ssize_t step, Py_ssize_t lane) noexcept nogil:
        """An update gives only the unshifted intercept. The centred one makes the mean residual 0."""
        cdef Py_ssize_t lanes = self.lanes, n_targets = self.results.n_targets, n_params = self.n_columns - n_targets
        cdef Py_ssize_t n_steps = self.woodbury.n_windows, target, i
        cdef StridedVector shift = StridedVector(self.lane_shifts + lane, lanes), params
        cdef const double* values
        cdef double center, residual
        for target in range(n_targets):
            params = StridedVector(self.problem.params + target * lanes + lane, n_targets * lanes)
            center = self.problem.centered_intercept[target * lanes + lane] + shift.data[(n_params + target) * lanes]
            if not needs_center(params, shift, n_params, center):
                continue
            values = self.problem.gram.data + lane
            center = compute_residual(StridedVector(values, self.n_columns * lanes), params, n_params, target)
            for i in range(step, step + n_steps):
                values = lane + (self.get_row(self.leaving, i) if i < n_steps - 1
                                 else self.get_row(self.entering, i - n_steps + 1)).data
                residual = compute_residual(StridedVector(values, lanes), params, n_params, target)
                center += values[self.n_columns * lanes] * residual
            self.records.add_center(row, target, shift, center / self.woodbury.total_weight[lane]
                                    + shift.data[(n_params + target) * lanes])

    cdef void record_windows(self, Py_ssize_t step, const double* n_rows) noexcept nogil:
        """Record each lane's window at `step`. The lanes are solved together, once one of them needs a solution."""
        cdef const double* n_obs = self.problem.n_obs
        cdef bint is_solved = self.config.use_woodbury
        cdef Py_ssize_t n_targets = self.results.n_targets, n_params = self.n_columns - n_targets, lanes = self.lanes
        cdef Py_ssize_t lane, row, i
        cdef const WindowFactors* factors = self.lane_factors + step * lanes
        cdef double* deviance = self.results.deviance
        for lane in range(self.n_lanes_used):
            row = self.window_rows[step * lanes + lane]
            if row < 0 or self.results.status_codes[row] != PENDING:
                continue
            if n_rows[lane] < self.config.min_rows:
                self.results.record_failure(row, STATUS_TOO_FEW_ROWS, n_obs[lane])
                continue
            if self.use_double_double and not self.is_in_safe_range(self.problem.gram, lane):
                self.results.record_failure(row, OUT_OF_RANGE, n_obs[lane])
                self.may_have_invalid_value = True
                continue
            if not is_solved:
                is_solved = solve_least_squares(&self.problem, self.use_double_double, self.context)
            if self.use_double_double and not is_gram_sufficient(&self.problem, lane):
                self.results.record_failure(row, PENDING, n_obs[lane])
            elif self.use_double_double or self.problem.within_tolerance[lane]:
                self.results.record_least_squares(row, &self.problem, lane, n_rows[lane])
                if self.config.use_woodbury:
                    self.record_woodbury_centers(row, step, lane)
                elif n_targets > 1 or self.use_double_double or needs_center(
                    StridedVector(self.problem.params + lane, lanes), StridedVector(self.lane_shifts + lane, lanes),
                    n_params, self.problem.centered_intercept[lane] + self.lane_shifts[n_params * lanes + lane],
                ):
                    # The test above only saves the call, for a float64 solve, which has no aliased column.
                    self.records.add_least_squares(row, &self.problem, lane, n_rows[lane])
                for i in range(n_targets if self.run_factors else 0):
                    deviance[row * n_targets + i] *= factors[lane].weight_scale
            else:
                self.has_pending = True
