"""Solve for the effects of all columns by preconditioned conjugate gradients, with one recurrence in each lane.

The energy of a lane is r' M^-1 r, for its residual r and the preconditioner M. It estimates the weighted sum of squares
by which the demeaned column differs from the exact one.
"""

cimport cython
from libc.math cimport INFINITY
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport Arena, get_pointer
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._simd.fixed_effects_interface cimport FixedEffectKernels, GroupSweep
from fastreg._simd.interface cimport PAD
from fastreg._solvers.fixed_effects.schur_complement cimport GroupBlocks, SchurComplement

import numpy as np

cdef enum:
    # After this many iterations, the sweeps have cost as much as an approximate Cholesky factor of a dense graph.
    MAX_DIAGONAL_ITERATIONS = 100
    MAX_ITERATIONS = 10_000
    N_PANEL_VECTORS = 5
    CYCLES_PER_ROW = 8
    CYCLES_PER_LEVEL = 40

cdef extern from *:
    # The matrix is singular, and rounding leaves the level sums slightly outside its range. Once the energy has fallen
    # to that error it grows without bound, so a lane ends at its best iterate. The energy also rises, by less than the
    # condition number, when the iteration finds a weak link. A small rise is therefore conclusive only near the floor.
    const double NOISE_FLOOR_MULTIPLE "1e6"
    const double MAX_RISE_NEAR_FLOOR "1e2"
    const double MAX_RISE "1e14"


cdef struct Panel:
    double* solution
    double* best_solution
    double* residual
    double* direction
    double* preconditioned
    double* block_products  # one for each block of a sweep
    double* block_explained  # PAD entries for each block
    double[PAD] energy
    double[PAD] best_energy
    double[PAD] explained  # the sum of squares that the solution explains
    bint[PAD] is_running


cdef enum Stage:
    START, ITERATE, RESTART, FINISH


cdef void run_sweep_task(void* data, Py_ssize_t index, int worker) noexcept nogil:
    (<EffectSolver>data).sweep_block(index)


cdef void run_update_task(void* data, Py_ssize_t index, int worker) noexcept nogil:
    (<EffectSolver>data).update_panel(index)


cdef inline void add_panels(const FixedEffectKernels* kernels, double* y, const double* x, const double* factors,
                            Py_ssize_t n_levels) noexcept nogil:
    """y += factors * x, where `factors` is NULL for 1."""
    cdef double[PAD] ones
    cdef int k
    for k in range(PAD):
        ones[k] = 1
    kernels.combine_panels(y, ones, x, factors if factors else &ones[0], n_levels)


@cython.final
cdef class EffectSolver:
    """A reusable solver for level arrays of `width` columns."""

    cdef SchurComplement matrix
    cdef Arena arena
    cdef Panel* panels
    cdef Py_ssize_t* running_panels
    cdef Py_ssize_t width, n_panels, n_running_panels, n_levels, panel_size
    cdef readonly Py_ssize_t n_iter
    cdef Stage stage
    cdef GroupBlocks blocks
    cdef double* sums
    cdef const double* squares
    cdef const double* tolerances
    cdef const double* floors

    def __cinit__(self, SchurComplement matrix not None, Py_ssize_t width):
        cdef Py_ssize_t n_blocks = matrix.all_blocks.n_blocks, i
        cdef Panel* panel
        self.matrix = matrix
        self.arena = Arena()
        self.width = width
        self.n_panels = width // simd.lanes
        self.n_levels = matrix.groups.n_secondary_levels
        # The padding keeps the panels of different threads in different cache lines.
        self.panel_size = self.n_levels * simd.lanes + 2 * PAD
        self.panels = <Panel*>self.arena.allocate(self.n_panels * sizeof(Panel))
        self.running_panels = <Py_ssize_t*>self.arena.allocate(self.n_panels * sizeof(Py_ssize_t))
        for i in range(self.n_panels):
            panel = &self.panels[i]
            panel.solution = self.arena.allocate_doubles((N_PANEL_VECTORS + n_blocks) * self.panel_size)
            panel.best_solution = panel.solution + self.panel_size
            panel.residual = panel.solution + 2 * self.panel_size
            panel.direction = panel.solution + 3 * self.panel_size
            panel.preconditioned = panel.solution + 4 * self.panel_size
            panel.block_products = panel.solution + N_PANEL_VECTORS * self.panel_size
            panel.block_explained = self.arena.allocate_doubles(n_blocks * PAD)

    cdef void sweep_block(self, Py_ssize_t index) noexcept nogil:
        # Tasks that run at the same time mostly have different blocks, so they write to different groups.
        cdef Py_ssize_t panel_index = self.running_panels[index // self.blocks.n_blocks]
        cdef Py_ssize_t block = index % self.blocks.n_blocks
        cdef Panel* panel = &self.panels[panel_index]
        cdef GroupSweep sweep = GroupSweep(
            self.blocks.bounds[block], self.blocks.bounds[block + 1], panel.best_solution,
            self.sums + panel_index * simd.lanes, self.width, panel.block_products + block * self.panel_size, NULL,
        )
        if self.stage == START:
            sweep.explained = panel.block_explained + block * PAD
        elif self.stage == ITERATE:
            sweep.effects, sweep.sums = panel.direction, NULL
        if self.stage == FINISH:
            sweep.fitted_sums = NULL
        else:
            memset(sweep.fitted_sums, 0, self.panel_size * sizeof(double))
        self.matrix.kernels.sweep_groups(&self.matrix.mover_rows if self.stage == ITERATE else &self.matrix.rows,
                                         &sweep)

    cdef void update_panel(self, Py_ssize_t index) noexcept nogil:
        cdef Py_ssize_t panel_index = self.running_panels[index], first_column = panel_index * simd.lanes, block
        cdef Panel* panel = &self.panels[panel_index]
        if not self.blocks.n_blocks:
            memset(panel.block_products, 0, self.panel_size * sizeof(double))
        for block in range(1, self.blocks.n_blocks):
            add_panels(self.matrix.kernels, panel.block_products, panel.block_products + block * self.panel_size, NULL,
                       self.n_levels)
        if self.stage == START:
            self.start_panel(panel, first_column)
        elif self.stage == ITERATE:
            self.take_step(panel)
        self.choose_direction(panel, first_column)

    cdef void start_panel(self, Panel* panel, Py_ssize_t first_column) noexcept nogil:
        """With effects e, level sums s and the residual r of the normal equations, e explains e' (s + r)."""
        cdef const double* sums = self.sums + self.matrix.groups.n_groups * self.width + first_column
        cdef Py_ssize_t level, block, entry
        cdef int k
        for k in range(simd.lanes):
            panel.is_running[k], panel.explained[k] = True, 0
            for block in range(self.blocks.n_blocks):
                panel.explained[k] += panel.block_explained[block * PAD + k]
        for level in range(self.n_levels):
            for k in range(simd.lanes):
                entry = level * simd.lanes + k
                panel.residual[entry] = sums[level * self.width + k] - panel.block_products[entry]
                panel.explained[k] += panel.solution[entry] * (sums[level * self.width + k] + panel.residual[entry])

    cdef void take_step(self, Panel* panel) noexcept nogil:
        cdef const FixedEffectKernels* kernels = self.matrix.kernels
        cdef double[PAD] curvatures
        cdef double[PAD] step_lengths
        cdef int k
        self.matrix.add_dense_product(panel.direction, panel.block_products)
        kernels.dot_panels(panel.direction, panel.block_products, self.n_levels, curvatures)
        for k in range(simd.lanes):
            panel.is_running[k] &= 0 < curvatures[k] and panel.energy[k] / curvatures[k] < INFINITY
            step_lengths[k] = panel.energy[k] / curvatures[k] if panel.is_running[k] else 0
            panel.explained[k] += step_lengths[k] * panel.energy[k]
        add_panels(kernels, panel.solution, panel.direction, step_lengths, self.n_levels)
        for k in range(simd.lanes):
            step_lengths[k] = -step_lengths[k]
        add_panels(kernels, panel.residual, panel.block_products, step_lengths, self.n_levels)

    cdef void choose_direction(self, Panel* panel, Py_ssize_t first_column) noexcept nogil:
        """Record the best iterate of each lane, and stop the lane or set its next direction."""
        cdef const FixedEffectKernels* kernels = self.matrix.kernels
        cdef double[PAD] energies
        cdef double[PAD] momenta
        cdef double[PAD] is_running
        cdef double[PAD] is_best
        cdef double[PAD] is_worse
        cdef double energy, floor, max_rise
        cdef Py_ssize_t column
        cdef int k
        self.matrix.precondition(panel.residual, panel.preconditioned)
        kernels.dot_panels(panel.residual, panel.preconditioned, self.n_levels, energies)
        for k in range(simd.lanes):
            energy, column = energies[k], first_column + k
            floor = self.floors[column]
            is_best[k] = panel.is_running[k] and (self.stage != ITERATE or energy < panel.best_energy[k])
            is_worse[k] = 1 - is_best[k]
            if is_best[k]:
                panel.best_energy[k] = energy
            max_rise = MAX_RISE_NEAR_FLOOR if panel.best_energy[k] <= NOISE_FLOOR_MULTIPLE * floor else MAX_RISE
            panel.is_running[k] &= (max(self.tolerances[column] * (self.squares[column] - panel.explained[k]), floor)
                                    < energy <= max_rise * panel.best_energy[k])
            is_running[k] = panel.is_running[k]
            momenta[k] = energy / panel.energy[k] if panel.is_running[k] and self.stage == ITERATE else 0
            panel.energy[k] = energy
        kernels.combine_panels(panel.best_solution, is_worse, panel.solution, is_best, self.n_levels)
        kernels.combine_panels(panel.direction, momenta, panel.preconditioned, is_running, self.n_levels)

    cdef bint run_stage(self, Stage stage) noexcept nogil:
        """Run `stage` for the panels that need it. Return False if there are none, or if the call was cancelled."""
        cdef Py_ssize_t i
        cdef bint is_needed
        cdef int k
        self.stage, self.n_running_panels = stage, 0
        self.blocks = self.matrix.mover_blocks if stage == ITERATE else self.matrix.all_blocks
        if stage == RESTART:
            self.blocks.n_blocks = self.blocks.n_rows = 0
        for i in range(self.n_panels):
            is_needed = stage == START or stage == FINISH
            for k in range(0 if is_needed else simd.lanes):
                is_needed |= self.panels[i].is_running[k]
            self.running_panels[self.n_running_panels] = i
            self.n_running_panels += is_needed
        cdef double sweep_work = <double>CYCLES_PER_ROW * self.blocks.n_rows * self.n_running_panels
        cdef double update_work = <double>CYCLES_PER_LEVEL * self.n_levels * self.n_running_panels
        return (
            self.n_running_panels > 0
            and self.matrix.context.run_tasks(run_sweep_task, <void*>self, self.n_running_panels * self.blocks.n_blocks,
                                              self.matrix.context.choose_worker_count(sweep_work))
            and (stage == FINISH or self.matrix.context.run_tasks(
                run_update_task, <void*>self, self.n_running_panels,
                self.matrix.context.choose_worker_count(update_work),
            ))
            and self.matrix.context.poll_cancellation(0, sweep_work + update_work)
        )

    cdef bint iterate(self, Py_ssize_t max_iter) noexcept nogil:
        """Return whether every lane has stopped."""
        while self.n_iter < max_iter:
            if not self.run_stage(ITERATE):
                return True
            self.n_iter += 1
        return False

    def solve(self, sums, start, const double[::1] squares, const double[::1] tolerances, const double[::1] floors):
        cdef Py_ssize_t n_groups = self.matrix.groups.n_groups, level, i, j
        cdef size_t lane_bytes = simd.lanes * sizeof(double)
        cdef const double* start_values = NULL if start is None else get_pointer(start)
        cdef bint has_stopped
        cdef Panel* panel
        self.sums, self.n_iter = get_pointer(sums), 0
        self.squares, self.tolerances, self.floors = &squares[0], &tolerances[0], &floors[0]
        with nogil:
            for i in range(self.n_panels):
                panel = &self.panels[i]
                memset(panel.solution, 0, self.panel_size * sizeof(double))
                memset(panel.direction, 0, self.panel_size * sizeof(double))
                for level in range(self.n_levels if start_values else 0):
                    memcpy(panel.solution + level * simd.lanes, start_values + level * self.width + i * simd.lanes,
                           lane_bytes)
                memcpy(panel.best_solution, panel.solution, self.panel_size * sizeof(double))
            has_stopped = not self.run_stage(START) or self.iterate(MAX_DIAGONAL_ITERATIONS)
        self.matrix.context.check_status()
        cdef bint has_new_preconditioner = not has_stopped and self.matrix.factorize_remaining()
        with nogil:
            if not has_stopped and (not has_new_preconditioner or self.run_stage(RESTART)):
                self.iterate(MAX_ITERATIONS)
            self.run_stage(FINISH)
            for i in range(self.n_panels):
                for level in range(self.n_levels):
                    memcpy(self.sums + (n_groups + level) * self.width + i * simd.lanes,
                           self.panels[i].best_solution + level * simd.lanes, lane_bytes)
        self.matrix.context.check_status()
        explained, energies = np.empty((2, self.width))
        for j in range(self.width):
            explained[j] = self.panels[j // simd.lanes].explained[j % simd.lanes]
            energies[j] = self.panels[j // simd.lanes].best_energy[j % simd.lanes]
        return explained, energies
