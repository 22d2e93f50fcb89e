"""Run a scan: fit the null model, run the compiled tests, and refit those that need the single-fit solver."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple
lazy from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from fastreg._columns.column_reader import as_float64
from fastreg._design.dataset import Dataset
from fastreg._design.schema import get_numeric_schema
from fastreg._engine.reductions import SEPARATION_TOLERANCE
from fastreg._engine.table import Table
from fastreg._engine.thread_pool import ExecutionContext
from fastreg._estimation import estimate
from fastreg._exceptions import SeparationError
from fastreg._gwas.chromosomes import ChromosomeKind, build_sex_covariate
from fastreg._gwas.fallback_fits import LOGISTIC_SPEC, VariantTest, fit_linear, fit_logistic, is_aliased
from fastreg._gwas.genotype_block import NEEDS_FALLBACK, GenotypeBlock, ScanResultBuffer, VariantFilter
from fastreg._gwas.linear_scan import LinearScan
from fastreg._gwas.logistic_scan import LogisticNullModel, LogisticScan
from fastreg._gwas.orthonormalization import combine_columns, orthonormalize_columns
from fastreg._gwas.plink_filesets import PlinkFilesets
from fastreg._gwas.scan_input import ScanInput
from fastreg._gwas.scan_options import ScanOptions
from fastreg._gwas.score_scan import ScoreScan
from fastreg._gwas.variant_sums import VariantSums
from fastreg._model.fit_status import (
    STATUS_ALIASED,
    STATUS_FILTERED,
    STATUS_NOT_CONVERGED,
    STATUS_OK,
    STATUS_PERFECT_FIT,
    STATUS_SEPARATED,
    STATUS_TOO_FEW_ROWS,
)
from fastreg._model.solution import NotConvergedError, Solution
from fastreg._model.specification import LEAST_SQUARES
from fastreg._solvers.in_memory_problem import InMemoryProblem
from fastreg._solvers.least_squares.driver import run_least_squares
from fastreg._solvers.problem_interface import Problem
from fastreg._utils.array_types import Floats

# The last Newton step then changes a row's eta by at most 1.2e-6, and a standard error by half of that.
_NEWTON_TOLERANCE = 4e-6
# The work for a missing call grows with the square of the number of traits that share a pass.
_MAX_TRAITS_PER_PASS = 64
# The block size if there is no null model, in which case every test uses the single-fit solver.
_FALLBACK_BLOCK_VARIANTS = 1024
# A score test divides by the IRLS weights, which round to 0 beyond |eta| = 37. This adds nothing to their sums.
_MIN_CURVATURE = 1e-100
# Two copies, with a margin for the rounding of a mean.
_MAX_MEAN_CALL = 2 + 1e-9
type _Scan = LinearScan | LogisticScan | ScoreScan


class _NullDesign(NamedTuple):
    """The covariates of one pass, as the parts of a Table, and the samples that have them and its traits."""

    covariates: list[Any]
    column_names: list[str]
    is_complete: NDArray[np.bool_]
    variant_filter: VariantFilter


class ScanDriver:
    """Fills `results` for one scan. `complete_masks[t]` marks the samples with trait t and all covariates."""

    def __init__(self, scan_input: ScanInput, options: ScanOptions) -> None:
        self.scan_input, self.options, self.is_binary = scan_input, options, options.is_binary
        self.context = ExecutionContext(options.threads)
        self.results = ScanResultBuffer(
            scan_input.genotypes.n_variants, len(scan_input.traits), options.is_score_test
        )
        for name, trait in (
            zip(scan_input.trait_names, scan_input.traits, strict=True) if options.is_score_test else ()
        ):
            if len(fractions := trait[(trait > 0) & (trait < 1)]):
                raise ValueError(
                    f"test='score' needs cases and controls, but the trait {name!r} has the value {fractions[0]:g}"
                )
        if not scan_input.has_missing_values:
            self.complete_masks = [np.ones(scan_input.n_samples, bool)] * len(scan_input.traits)
            return
        has_covariates = Table(
            scan_input.n_samples, scan_input.covariates, drop_missing=True
        ).compute_active_mask()
        self.complete_masks = [has_covariates & ~np.isnan(as_float64(trait)) for trait in scan_input.traits]
        if not any(mask.any() for mask in self.complete_masks):
            raise ValueError(
                "there are no samples to test: none has both a value of y and all the covariates"
            )

    def test_variants(self, advance: Callable[[int], object]) -> ScanResultBuffer:
        """Test every variant against every trait, and call advance(n_tests) after each block of variants."""
        for kind, variant_ranges in self.scan_input.genotypes.ranges_by_kind.items():
            for traits in self._group_traits_by_pass():
                design = self._build_null_design(kind, self.complete_masks[traits[0]])
                self._run_pass(design, traits, variant_ranges, advance)
            for variants in variant_ranges if kind.is_haploid else ():
                # PLINK stores one copy of a haploid allele as 2, which halves coef and std_error.
                self.results.values[:2, variants.start : variants.stop] *= 2
        return self.results

    def _build_null_design(self, kind: ChromosomeKind, is_complete: NDArray[np.bool_]) -> _NullDesign:
        covariates, names = self.scan_input.covariates, self.scan_input.column_names
        if isinstance(filesets := self.scan_input.genotypes, PlinkFilesets):
            sex = build_sex_covariate(kind, filesets.samples.is_male, is_complete)
            if sex is not None:
                covariates, names, is_complete = (
                    [*covariates, sex],
                    [*names, "SEX"],
                    is_complete & ~np.isnan(sex),
                )
        min_minor_sum = self.options.min_mac * (2 if kind.is_haploid else 1)
        variant_filter = VariantFilter(
            self.options.min_maf, min_minor_sum, self.options.max_missing, int(is_complete.sum())
        )
        return _NullDesign(covariates, names, is_complete, variant_filter)

    def _run_pass(
        self,
        design: _NullDesign,
        traits: list[int],
        variant_ranges: list[range],
        advance: Callable[[int], object],
    ) -> None:
        scan, null_status = self._build_scan(design, traits)
        variants_per_block = scan.variants_per_block if scan else _FALLBACK_BLOCK_VARIANTS
        has_negative_calls = False
        for variants in variant_ranges:
            start = variants.start
            with closing(
                self.scan_input.genotypes.iterate_blocks(variants, variants_per_block, self.options.threads)
            ) as blocks:
                for genotypes in blocks:
                    stop = start + genotypes.n_variants
                    if scan:
                        scan.test_block(genotypes, start)
                    else:
                        self.results.status_codes[start:stop, traits] = NEEDS_FALLBACK
                    if self.is_binary and isinstance(scan, LinearScan):
                        self._mark_undefined_tests(slice(start, stop), traits[0], null_status)
                    for variant, trait in self.results.find_fallback_tests(start, stop):
                        self._run_fallback_test(
                            design, genotypes, variant - start, variant, trait, null_status
                        )
                    has_negative_calls |= genotypes.may_have_negative_calls
                    advance(genotypes.n_variants * len(traits))
                    start = stop
            if self.options.min_maf or self.options.min_mac:
                self._check_allele_counts(variants, traits[0], has_negative_calls)

    def _check_allele_counts(self, variants: range, trait: int, has_negative_calls: bool) -> None:
        mean_calls = self.results.values[-1, variants.start : variants.stop, trait]
        if has_negative_calls or (is_too_large := mean_calls > _MAX_MEAN_CALL).any():
            fault = (
                "negative values"
                if has_negative_calls
                else f"a column with the mean {mean_calls[is_too_large][0]:g}"
            )
            raise ValueError(
                f"min_maf and min_mac need allele counts or dosages from 0 to 2, but G has {fault}"
            )

    def _build_scan(self, design: _NullDesign, traits: list[int]) -> tuple[_Scan | None, int]:
        """Return the scan, or None if every test needs the single-fit solver, and the status of the null fit."""
        if not design.is_complete.any():
            return None, STATUS_TOO_FEW_ROWS
        if not self.is_binary:
            return self._build_linear_scan(design, traits), STATUS_OK
        try:
            return self._build_binary_scan(design, traits[0]), STATUS_OK
        except SeparationError:
            null_status = STATUS_SEPARATED
        except NotConvergedError:
            null_status = STATUS_NOT_CONVERGED
        # If no variant has a test, the linear scan counts the samples.
        if self._is_fitted_exactly(design.covariates, design, traits[0]):
            return self._build_linear_scan(design, traits), STATUS_SEPARATED
        return self._build_linear_scan(design, traits) if self.options.is_score_test else None, null_status

    def _mark_undefined_tests(self, variants: slice, trait: int, status: int) -> None:
        """Convert the linear scan's fits of a binary trait to tests with `status` and no estimate."""
        status_codes = self.results.status_codes[variants, trait]
        status_codes[(status_codes == STATUS_PERFECT_FIT) | (status_codes == STATUS_OK)] = status
        coef, std_errors, _, df, _ = self.results.values[:, variants, trait]
        coef[:], std_errors[:], df[:] = np.nan, np.nan, np.inf

    def _group_traits_by_pass(self) -> Iterator[list[int]]:
        """Yield the traits of each pass over the variants. Linear traits with equal masks share a pass."""
        traits_by_mask: dict[Any, list[int]] = {}
        for trait, mask in enumerate(self.complete_masks):
            traits_by_mask.setdefault(trait if self.is_binary else mask.tobytes(), []).append(trait)
        for traits in traits_by_mask.values():
            for start in range(0, len(traits), _MAX_TRAITS_PER_PASS):
                yield traits[start : start + _MAX_TRAITS_PER_PASS]

    def _build_problem(self, table: Table, design: _NullDesign) -> Problem:
        names = [*design.column_names, "variant", "trait"][: table.width]
        schema = get_numeric_schema(table.width, tuple(names), self.scan_input.trait_names[: table.n_targets])
        return InMemoryProblem(Dataset(table, schema, True, True), self.context)

    def _orthonormalize_table(self, table: Table, design: _NullDesign) -> tuple[Floats, float, bool]:
        solver = run_least_squares(self._build_problem(table, design), table.n_targets)
        return orthonormalize_columns(table, solver, self.context)

    def _is_fitted_exactly(self, parts: list[Any], design: _NullDesign, trait: int) -> bool:
        """Whether the residuals of `trait` on `parts` are only rounding error, by the rule that aliases columns."""
        n_samples, y = self.scan_input.n_samples, self.scan_input.traits[trait]
        table = Table(n_samples, [*parts, y], [np.zeros(n_samples)], drop_missing=True)
        return is_aliased(estimate(self._build_problem(table, design), LEAST_SQUARES))

    def _build_linear_scan(self, design: _NullDesign, traits: list[int]) -> LinearScan:
        scan_input, n_samples, n_traits = self.scan_input, self.scan_input.n_samples, len(traits)
        table = Table(
            n_samples,
            design.covariates,
            [scan_input.traits[trait] for trait in traits],
            drop_missing=not design.is_complete.all(),
        )
        basis, covariate_noise, is_orthonormal = self._orthonormalize_table(table, design)
        if not is_orthonormal:
            for column_index, trait in enumerate(traits, -n_traits):
                if self._is_fitted_exactly(design.covariates, design, trait):
                    basis[:, column_index] = 0
            basis = self._orthonormalize_table(
                Table(n_samples, [basis[:, 1:-n_traits]], [basis[:, -n_traits:]], weights=basis[:, 0]), design
            )[0]
        sums = VariantSums(
            basis, basis.shape[1] - n_traits, False, scan_input.genotypes.n_variants, self.context
        )
        return LinearScan(sums, covariate_noise, traits, design.variant_filter, self.results)

    def _build_binary_scan(self, design: _NullDesign, trait: int) -> LogisticScan | ScoreScan:
        """Raise if the null model is completely separated or does not converge."""
        n_samples, is_complete = self.scan_input.n_samples, design.is_complete
        y, is_fitted = np.where(is_complete, self.scan_input.traits[trait], 0), is_complete
        while True:
            basis, covariate_noise, _ = self._orthonormalize_table(
                Table(n_samples, design.covariates, weights=is_fitted), design
            )
            table = Table(n_samples, [basis[:, 1:]], [y], weights=is_fitted)
            null_fit = estimate(self._build_problem(table, design), LOGISTIC_SPEC)
            if not len(null_fit.get_separating_directions()):
                break
            # Rows that the covariates separate remain separated when any variant is added.
            eta_changes = self._combine_shifted_columns(table, null_fit, null_fit.get_separating_directions())
            is_fitted = is_fitted & (np.abs(eta_changes) <= SEPARATION_TOLERANCE).all(axis=1)
        assert null_fit.inverse_cholesky_factor is not None
        columns = self._combine_shifted_columns(
            table,
            null_fit,
            np.vstack([null_fit.inverse_cholesky_factor.T, null_fit.get_shifted_coefficients(False)]),
        )
        columns[:, 0], eta = is_fitted, columns[:, -1].copy()
        mean = 0.5 + 0.5 * np.tanh(eta / 2)
        curvature = mean * (1 - mean) * is_fitted
        params = (columns[:, :-1] * (curvature * eta)[:, None]).sum(axis=0)
        params[0] /= curvature.sum()
        model_columns = np.vstack([columns.T[:-1], y, 2.0 * is_fitted - is_complete, mean, eta])
        null_model = LogisticNullModel(
            model_columns, params, curvature.sum(), null_fit.null_deviance / null_fit.n_obs, covariate_noise
        )
        spec = LOGISTIC_SPEC._replace(tol=_NEWTON_TOLERANCE)
        if not self.options.is_score_test:
            return LogisticScan(null_model, spec, trait, design.variant_filter, self.results, self.context)
        weights = np.maximum(curvature, _MIN_CURVATURE) * is_fitted
        rows = np.vstack([is_complete, weights, columns.T[:-1], (y - mean) * is_fitted])
        rows[2:-1] *= weights
        sums = VariantSums(rows.T, len(params), True, self.scan_input.genotypes.n_variants, self.context)
        tail_probability = self.options.firth_threshold / 2
        min_firth_statistic = -NormalDist().inv_cdf(tail_probability) if tail_probability else np.inf
        return ScoreScan(
            sums, null_model, spec, min_firth_statistic, trait, design.variant_filter, self.results
        )

    def _combine_shifted_columns(self, table: Table, null_fit: Solution, vectors: Floats) -> Floats:
        return combine_columns(table, null_fit.shift, np.pad(vectors, ((0, 0), (0, 1))), self.context)

    def _run_fallback_test(
        self,
        design: _NullDesign,
        genotypes: GenotypeBlock,
        index_in_block: int,
        variant: int,
        trait: int,
        null_status: int,
    ) -> None:
        """Fit one test with the single-fit solver. `variant` is column `index_in_block` of `genotypes`."""
        column = genotypes.read_masked_column(index_in_block)
        values = as_float64(column)
        if np.isinf(values).any():
            raise ValueError(
                f"G must be finite or missing, but column {variant} "
                f"is infinite in row {np.isinf(values).argmax()}"
            )
        values = values[design.is_complete & ~np.isnan(values)]
        parts, y = [*design.covariates, column], [self.scan_input.traits[trait]]
        result: VariantTest = (STATUS_ALIASED, np.nan, np.nan, np.nan)
        if design.variant_filter.excludes(len(values), values.sum()):
            result = (STATUS_FILTERED, np.nan, np.nan, np.nan)
        elif len(values) and values.min() < values.max():
            problem = self._build_problem(Table(len(column), parts, y, drop_missing=True), design)
            if not self.is_binary:
                result = fit_linear(problem)
            elif self.options.is_score_test and null_status != STATUS_OK:
                result = (null_status, np.nan, np.nan, np.nan)
            else:
                result = fit_logistic(problem, self.options.is_score_test)
        status, coef, std_error, df = result
        if df == 0 or (status == STATUS_ALIASED and len(values) <= len(design.column_names) + 2):
            status = STATUS_TOO_FEW_ROWS
        elif status == STATUS_OK and not self.is_binary and self._is_fitted_exactly(parts, design, trait):
            status, std_error = STATUS_PERFECT_FIT, np.nan
        self.results.status_codes[variant, trait] = status
        mean = values.mean() if len(values) else np.nan
        self.results.values[:, variant, trait] = (
            coef,
            std_error,
            len(values),
            np.inf if self.is_binary else df,
            mean,
        )
