"""Proximal Newton steps by coordinate descent, for working sets that are too large for a Gram matrix.

Each coordinate moves along its column less the column's weighted mean, so the intercept stays optimal while a sparse
column stays sparse. Where the sweeps converge slowly, as on correlated columns, conjugate gradients minimise over the
nonzero coefficients. `source.residuals` holds the quadratic model's residuals at `target` throughout.
"""

cimport cython
from libc.math cimport INFINITY, fabs
from libc.string cimport memcpy, memset

from fastreg._engine.arena cimport Arena
from fastreg._engine.cpu_dispatch cimport simd
from fastreg._engine.model_config cimport ModelConfig, read_model_spec
from fastreg._engine.thread_pool cimport ExecutionContext
from fastreg._simd.interface cimport GAUSSIAN, IDENTITY, Columns, RowSelection
from fastreg._solvers.elastic_net.active_set cimport compute_violation
from fastreg._solvers.elastic_net.column_likelihood cimport ColumnLikelihood, add_column, dot_column, get_output
from fastreg._solvers.elastic_net.gram_solver cimport copy_column_penalty
from fastreg._solvers.elastic_net.optimality cimport clip_coefficient
from fastreg._solvers.elastic_net.proximal_step cimport ProximalStep
from fastreg._solvers.glm.newton cimport ESTIMATES, Newton
from fastreg._solvers.glm.step_solver cimport Iterate, QuadraticModel
from fastreg._solvers.matrix_free.objective cimport apply_curvature

cdef enum:
    SWEEPS_PER_CYCLE = 4  # between tests of whether conjugate gradients are needed
    MIN_CG_ITERATIONS = 8
    MAX_CG_ITERATIONS = 1024
    MAX_HALVINGS = 12  # of a step of conjugate gradients that leaves the orthant

cdef extern from *:
    # An inner solve reduces the violation by these factors. The model of least squares is exact.
    const double FORCING_TERM "0.1"
    const double LINEAR_FORCING_TERM "1e-3"
    const double INNER_TARGET_RATIO "0.5"  # of the tolerance, so that the next pass passes the test
    const double NEGLIGIBLE_RATIO "1e-3"  # of the tolerance: a smaller violation is not worth an update
    # After a Newton step that contracts the violation by less than this, the inner solves become stricter.
    const double SLOW_STEP_CONTRACTION "0.7"
    const double MIN_STRICTNESS "0.01"
    const double SLOW_CYCLE_CONTRACTION "0.1"  # above this, conjugate gradients gain more for each product


@cython.final
cdef class CoordinateDescentStep(ProximalStep):
    cdef ColumnLikelihood source
    cdef Columns products  # for each output and row
    cdef double* is_swept  # not 0 for the coefficients that a sweep visits
    # The vectors of conjugate gradients. `signs` is 0 for the coefficients that it holds fixed.
    cdef double* signs
    cdef double* gradient
    cdef double* direction
    cdef double* preconditioned
    cdef double* step
    cdef double n_passes, max_passes
    cdef double last_largest  # the largest violation ratio of a slope at the previous iterate
    cdef double strictness  # multiplies the target of an inner solve

    def __cinit__(self, ColumnLikelihood source not None, Arena arena not None):
        self.source, self.strictness = source, 1
        self.norms = source.norms
        self.products = source.residuals
        self.products.data = arena.allocate_zeros(source.n_outputs * self.products.stride)

    cdef int allocate_vectors(self, Arena arena) except -1:
        self.is_swept = arena.allocate_zeros(6 * self.ld)
        self.signs, self.gradient = self.is_swept + self.ld, self.is_swept + 2 * self.ld
        self.direction, self.preconditioned = self.is_swept + 3 * self.ld, self.is_swept + 4 * self.ld
        self.step = self.is_swept + 5 * self.ld
        return 0

    cdef bint set_quadratic_model(self, const QuadraticModel* model, ExecutionContext context) noexcept nogil:
        cdef Py_ssize_t j
        self.penalty, self.shift = model.penalty, model.shift
        self.has_current_hessian = True
        for j in range(self.size):
            if not self.norms[j] < INFINITY:
                return False
        return True

    cdef inline double get_threshold(self, Py_ssize_t index) noexcept nogil:
        return self.penalty.l1 * self.penalty.columns.l1_factors[index]

    cdef inline double get_ridge(self, Py_ssize_t index) noexcept nogil:
        return self.penalty.l2 * self.penalty.columns.l2_factors[index]

    cdef inline double measure_violation(self, Py_ssize_t index, double score) noexcept nogil:
        """The violation at `target` over its tolerance. `score` includes the ridge term."""
        cdef double violation = compute_violation(score, self.target[index], self.get_threshold(index),
                                                  self.penalty.columns.lower[index], self.penalty.columns.upper[index])
        return violation / self.tolerances[index] if violation > 0 else 0

    cdef inline bint count_pass(self) noexcept nogil:
        """Return False if the fit is cancelled, or has used its passes."""
        self.n_passes += 1
        return (self.source.context.poll_cancellation(0, <double>self.source.n_entries * self.source.n_outputs)
                and self.n_passes < self.max_passes)

    cdef bint minimize_model(self, const Iterate* iterate) noexcept nogil:
        cdef bint is_linear = self.model.family.distribution == GAUSSIAN and self.model.family.link == IDENTITY
        cdef double largest = 0, ratio, cycle_ratio = INFINITY, change
        cdef Py_ssize_t n_sweeps = 0, n_cg_iterations = MIN_CG_ITERATIONS, last_full_sweep = 0, j
        for j in range(self.size):
            self.target[j] = clip_coefficient(self.penalty, j, iterate.params[j])
            ratio = self.measure_violation(j, iterate.score[j])
            self.is_swept[j] = self.target[j] != 0 or ratio > 0
            if j >= self.source.n_outputs and largest < ratio < INFINITY:
                largest = ratio
        # The updates of many correlated columns can add up to more than any violation that a sweep met.
        if iterate.started and largest > SLOW_STEP_CONTRACTION * self.last_largest:
            self.strictness = max(self.strictness * FORCING_TERM, MIN_STRICTNESS)
        self.last_largest = largest
        cdef double target_ratio = self.strictness * max(largest * (LINEAR_FORCING_TERM if is_linear else FORCING_TERM),
                                                         INNER_TARGET_RATIO)
        while True:
            ratio = self.sweep()
            n_sweeps += 1
            if not self.count_pass():
                return False
            if ratio <= target_ratio:
                # After many sweeps the omitted coefficients may have become violators.
                if n_sweeps - last_full_sweep <= (1 if last_full_sweep else 2 * SWEEPS_PER_CYCLE):
                    break
                last_full_sweep = n_sweeps
                for j in range(self.size):
                    self.is_swept[j] = True
            elif n_sweeps % SWEEPS_PER_CYCLE == 0:
                if cycle_ratio <= ratio <= INNER_TARGET_RATIO:
                    break  # rounding error keeps a stricter target out of reach
                if ratio > SLOW_CYCLE_CONTRACTION * cycle_ratio:
                    if self.run_conjugate_gradients(n_cg_iterations, target_ratio):
                        n_cg_iterations = min(2 * n_cg_iterations, <Py_ssize_t>MAX_CG_ITERATIONS)
                    else:
                        n_cg_iterations = max(n_cg_iterations // 2, <Py_ssize_t>MIN_CG_ITERATIONS)
                cycle_ratio = ratio
        # The decrease that the linear model predicts, which at the minimum is at least step' H step.
        self.decrement = 0
        for j in range(self.size):
            change = self.target[j] - iterate.params[j]
            self.decrement += (change * iterate.score[j]
                               - self.get_threshold(j) * (fabs(self.target[j]) - fabs(iterate.params[j])))
        self.decrement = fabs(self.decrement)
        return True

    cdef double sweep(self) noexcept nogil:
        """Update each coefficient once. Return the largest violation ratio that was met."""
        cdef Py_ssize_t n_outputs = self.source.n_outputs, j, c
        cdef double largest = 0
        for c in range(n_outputs):
            if n_outputs > 1:
                memcpy(self.products.data, get_output(self.source.residuals, c), self.products.n_rows * sizeof(double))
            largest = max(largest, self.sweep_output(c))
            if n_outputs > 1:
                self.update_other_classes(c)
        for j in range(1, self.source.n_columns if n_outputs > 1 else 0):
            self.center_classes(j * n_outputs)
        return largest

    cdef double sweep_output(self, Py_ssize_t output) noexcept nogil:
        cdef double* residuals = get_output(self.source.residuals, output)
        cdef const double* curvatures = get_output(self.source.curvatures, output)
        cdef double total_curvature = self.source.squares[output], largest = 0
        cdef double intercept_change = 0, score, ratio, curvature, value, change
        cdef Py_ssize_t index, j
        if self.model.intercept and total_curvature > 0:
            intercept_change = dot_column(self.source.columns[0], residuals) / total_curvature
        # The true residuals are residuals - intercept_change * curvatures.
        for j in range(1, self.source.n_columns):
            index = j * self.source.n_outputs + output
            if not self.is_swept[index]:
                continue
            score = (dot_column(self.source.columns[j], residuals) - self.get_ridge(index) * self.target[index]
                     - intercept_change * total_curvature * self.source.means[index])
            ratio = self.measure_violation(index, score)
            if ratio < NEGLIGIBLE_RATIO:
                self.is_swept[index] = self.target[index] != 0
                continue
            curvature, value = self.source.squares[index] + self.get_ridge(index), 0
            if curvature > 0:
                value = score + curvature * self.target[index]
                value = (value - min(max(value, -self.get_threshold(index)), self.get_threshold(index))) / curvature
                value = clip_coefficient(self.penalty, index, value)
            change, self.target[index] = value - self.target[index], value
            if change:
                largest = max(largest, ratio)
                add_column(self.source.columns[j], -change, curvatures, residuals)
                intercept_change -= change * self.source.means[index]
        add_column(self.source.columns[0], -intercept_change, curvatures, residuals)
        self.target[output] += intercept_change
        return largest

    cdef void update_other_classes(self, Py_ssize_t output) noexcept nogil:
        """Pass on the change of the residuals of `output` from `products`, in proportion to the probabilities."""
        cdef Columns probabilities = self.source.residuals
        cdef double* changes = self.products.data
        cdef double* others = get_output(self.products, 1)
        cdef Py_ssize_t n_rows = self.source.n_rows, c, i
        probabilities.data = self.source.likelihood.row_cache
        memset(others, 0, n_rows * sizeof(double))
        for c in range(self.source.n_outputs):
            for i in range(n_rows if c != output else 0):
                others[i] += get_output(probabilities, c)[i]
        for i in range(n_rows):
            changes[i] = (changes[i] - get_output(self.source.residuals, output)[i]) / others[i] if others[i] else 0
        for c in range(self.source.n_outputs):
            for i in range(n_rows if c != output else 0):
                get_output(self.source.residuals, c)[i] += changes[i] * get_output(probabilities, c)[i]

    cdef void center_classes(self, Py_ssize_t first) noexcept nogil:
        """Add the constant that minimises the penalty to one column's coefficients, which changes no probability."""
        cdef double* coef = self.target + first
        cdef double threshold = self.get_threshold(first), ridge = self.get_ridge(first), sign, slope, distance, value
        cdef Py_ssize_t n_outputs = self.source.n_outputs, n_decreasing, c
        for sign in (1.0, -1.0):
            while True:
                # The penalty's slope along -sign, and the distance to the first coefficient that reaches zero.
                slope, distance, n_decreasing = 0, INFINITY, 0
                for c in range(n_outputs):
                    value = sign * coef[c]
                    slope -= ridge * value
                    if value > 0:
                        distance, n_decreasing = min(distance, value), n_decreasing + 1
                slope += threshold * (n_outputs - 2 * n_decreasing)
                if not slope < -NEGLIGIBLE_RATIO * self.tolerances[first]:
                    break
                value = min(distance, -slope / (ridge * n_outputs)) if ridge else distance
                for c in range(n_outputs):
                    coef[c] -= sign * value
                    self.is_swept[first + c] = True
                if value < distance:
                    break

    cdef void center_step(self, double* vector) noexcept nogil:
        """Subtract from the intercepts the weighted mean of the change of eta that the slopes in `vector` cause."""
        cdef Py_ssize_t n_outputs = self.source.n_outputs, j, c
        for j in range(1, self.source.n_columns):
            for c in range(n_outputs):
                vector[c] -= self.source.means[j * n_outputs + c] * vector[j * n_outputs + c]

    cdef double precondition_gradient(self) noexcept nogil:
        """Apply the inverse diagonal of the centred columns' Hessian, and return the largest violation ratio."""
        cdef Py_ssize_t n_outputs = self.source.n_outputs, j
        cdef double largest = 0, centered
        for j in range(self.size):
            self.preconditioned[j] = 0
            if self.signs[j]:
                centered = self.gradient[j] - self.source.means[j] * self.gradient[j % n_outputs]
                self.preconditioned[j] = centered / (self.source.squares[j] + self.get_ridge(j))
                largest = max(largest, fabs(centered) / self.tolerances[j] * (j >= n_outputs))
        self.center_step(self.preconditioned)
        return largest

    cdef double apply_hessian(self, const double* vector) noexcept nogil:
        """Set `products` to the decrease of the residuals along `vector`. Return vector' X' residuals."""
        cdef double slope = 0
        cdef Py_ssize_t c
        self.source.multiply(vector, self.products)
        for c in range(self.source.n_outputs):
            slope += simd.dot(get_output(self.products, c), get_output(self.source.residuals, c), self.products.n_rows)
        if self.source.n_outputs > 1:
            apply_curvature(<void*>self.source.likelihood, RowSelection(0, self.source.n_rows, NULL), self.products,
                            NULL)
        else:
            for c in range(self.source.n_rows):
                self.products.data[c] *= self.source.curvatures.data[c]
        return slope

    cdef void project(self, Columns values, double* out) noexcept nogil:
        """out = X' values, for the coefficients that have a sign."""
        cdef Py_ssize_t n_outputs = self.source.n_outputs, index
        for index in range(self.size):
            out[index] = 0
            if self.signs[index]:
                out[index] = dot_column(self.source.columns[index // n_outputs], get_output(values, index % n_outputs))

    cdef bint run_conjugate_gradients(self, Py_ssize_t n_iterations, double target_ratio) noexcept nogil:
        """Minimise over the free coefficients with their signs fixed. Return whether the whole step was taken."""
        cdef double* product = self.preconditioned
        cdef double rho, last_rho = INFINITY, curvature, alpha
        cdef Py_ssize_t j, _iteration
        for j in range(self.size):
            self.signs[j] = self.step[j] = self.direction[j] = 0
            if (self.penalty.columns.lower[j] < self.target[j] < self.penalty.columns.upper[j]
                    and (self.target[j] or not self.get_threshold(j)) and self.source.squares[j] > 0):
                self.signs[j] = 1 if self.target[j] > 0 else -1
        self.project(self.source.residuals, self.gradient)
        for j in range(self.size):
            if self.signs[j]:
                self.gradient[j] -= self.get_ridge(j) * self.target[j] + self.signs[j] * self.get_threshold(j)
        for _iteration in range(n_iterations):
            if self.precondition_gradient() <= INNER_TARGET_RATIO * target_ratio or not self.count_pass():
                break
            rho = simd.dot(self.gradient, self.preconditioned, self.ld)
            for j in range(self.size):
                self.direction[j] = self.preconditioned[j] + rho / last_rho * self.direction[j]
            self.apply_hessian(self.direction)
            self.project(self.products, product)
            for j in range(self.size):
                product[j] += self.get_ridge(j) * self.direction[j]
            curvature = simd.dot(self.direction, product, self.ld)
            if not (curvature > 0 and rho > 0):
                break
            alpha, last_rho = rho / curvature, rho
            for j in range(self.size):
                self.step[j] += alpha * self.direction[j]
                self.gradient[j] -= alpha * product[j]
        return self.take_projected_step()

    cdef bint take_projected_step(self) noexcept nogil:
        """Take the largest of `step` / 2^k, projected on the orthant, that helps. Return whether k is 0."""
        cdef Py_ssize_t n_outputs = self.source.n_outputs, n_halvings, j, c, i
        cdef double* values = self.preconditioned
        cdef double* change = self.direction
        cdef double fraction = 1, gain
        for n_halvings in range(MAX_HALVINGS):
            gain = 0
            for j in range(self.size):
                values[j] = clip_coefficient(self.penalty, j, self.target[j] + fraction * self.step[j])
                if values[j] * self.signs[j] < 0 and self.get_threshold(j):
                    values[j] = 0
                change[j] = values[j] - self.target[j]
                gain -= change[j] * (self.signs[j] * self.get_threshold(j)
                                     + self.get_ridge(j) * (self.target[j] + change[j] / 2))
                # The intercept makes up for the part of the step that is cut off.
                change[j % n_outputs] += self.source.means[j] * (fraction * self.step[j] - change[j])
            gain += self.apply_hessian(change)
            self.project(self.products, self.gradient)
            gain -= simd.dot(change, self.gradient, self.ld) / 2
            if gain > 0:
                for c in range(n_outputs):
                    self.target[c] += change[c]
                    for i in range(self.source.n_rows):
                        get_output(self.source.residuals, c)[i] -= get_output(self.products, c)[i]
                memcpy(self.target + n_outputs, values + n_outputs, (self.size - n_outputs) * sizeof(double))
                return n_halvings == 0
            self.n_passes += 1
            fraction /= 2
        return False


def run_coordinate_descent(ColumnLikelihood source not None, spec, columns, shift, start, double max_passes,
                           double null_deviance):
    """Return the finished Newton and its step solver. `columns`, `shift` and `start` cover each coefficient."""
    cdef Py_ssize_t size = source.n_columns * source.n_outputs
    if any([len(values) != size for values in (*columns, shift, start)]):
        raise ValueError(f"columns, shift and start must have {size} values, one for each coefficient")
    cdef Arena arena = Arena()
    cdef ModelConfig model = read_model_spec(spec)
    model.penalty.columns = copy_column_penalty(columns, arena)
    model.penalty.n_unpenalized = source.n_outputs
    cdef CoordinateDescentStep solver = CoordinateDescentStep(source, arena)
    solver.configure(model, size, arena)
    solver.allocate_vectors(arena)
    solver.max_passes, solver.reference_deviance = max_passes, null_deviance
    cdef Newton newton = Newton.__new__(Newton)
    newton.configure(model, solver, 0, arena)
    newton.request.shift = arena.copy_vector(shift)
    memcpy(newton.trial, arena.copy_vector(start), size * sizeof(double))
    memcpy(newton.params, newton.trial, size * sizeof(double))
    with nogil:
        newton.reset_state(ESTIMATES, 1, 1)
        newton.run_iterations(source)
    source.context.check_status()
    return newton, solver
