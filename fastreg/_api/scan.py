"""The public function that tests many variants, one at a time, against the same traits."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from fastreg._results.scan_result import ScanFamily, ScanResult
from fastreg._utils.progress import open_progress_bar
from fastreg._utils.public_module import set_public_module
from fastreg._utils.validation import check_flag, check_number
lazy from fastreg._gwas.scan_driver import ScanDriver
lazy from fastreg._gwas.scan_input import ScanArguments, prepare_scan_inputs
lazy from fastreg._gwas.scan_options import ScanOptions

# A thousandth of the null variants then take Firth's fit, which costs less than the tests of the others.
_DEFAULT_FIRTH_THRESHOLD = 1e-3


@set_public_module
def scan(
    G: Any,
    y: Any,
    *,
    covariates: Any = None,
    traits: str | Sequence[str] | None = None,
    covariate_names: str | Sequence[str] | None = None,
    family: Literal["gaussian", "binomial"] = "gaussian",
    test: Literal["wald", "score"] = "wald",
    firth_threshold: float | None = None,
    min_maf: float = 0.0,
    min_mac: float = 0.0,
    max_missing: float = 1.0,
    threads: int | None = None,
    progress: bool = False,
) -> ScanResult:
    """For each column of `G`, fit `y` on an intercept, the covariates and that column.

    Each test uses its own complete cases. Relatedness between samples is not modelled.

    Parameters
    ----------
    G
        An array or memmap with a row for each sample, in which NaN is missing, and so is -127 in int8.
        Or the path of a PLINK .pgen or .bed, or a list of them, which are streamed. The effect allele is
        ALT, the first in a .bim. A .pgen needs pgenlib, and gives its dosages where it stores them.
        As in PLINK 2, Y and MT are haploid, Y leaves out females, and X takes sex as a covariate.
    y
        One trait, or k of them as columns. With filesets it is an array in the order of their samples, or a
        table or text file that is matched on its IID column (and FID, if it has one). There -9 is missing,
        a binary trait may be coded 1/2, and a sample that is not listed is missing.
    covariates
        In the same forms as `y`, or a list of tables and files. Text and categorical columns become indicators.
    traits, covariate_names
        The columns of `y` and of `covariates` to use; by default all. One trait gives no trait axis.
    family : {"gaussian", "binomial"}
        Where a column separates a binomial trait, its Wald test is Firth's fit, with the status "firth".
    test : {"wald", "score"}
        For a binomial trait, "score" fits the null model once and takes small p-values from the saddlepoint
        approximation. It is faster, and stays calibrated with few cases or rare alleles.
    firth_threshold
        A score test with a p-value below this, by default 0.001, takes its effect size from Firth's fit.
    min_maf, min_mac, max_missing
        Limits on the minor allele's frequency and count, and on the fraction of missing calls, among each
        trait's samples. A variant that fails one is not fitted, and has the status "filtered".
    threads
        The default is `runtime_info()["threads"]`. The result does not depend on it.
    progress
        Show a progress bar.

    Examples
    --------
    >>> import fastreg as fr
    >>> G = [[0, 1], [1, 1], [2, 1], [1, 1], [0, 1]]
    >>> result = fr.scan(G, [1.0, 3.1, 5.0, 2.9, 1.0])
    >>> result.coef.round(3), list(result.status)
    (array([ 2., nan]), ['ok', 'aliased'])
    """
    is_binary = _check_choice(family, "family", ("gaussian", "binomial")) == "binomial"
    is_score_test = _check_choice(test, "test", ("wald", "score")) == "score"
    if is_score_test and not is_binary:
        raise ValueError(f"test='score' needs family='binomial', not {family!r}, whose t test is exact")
    if firth_threshold is None:
        firth_threshold = _DEFAULT_FIRTH_THRESHOLD
    elif not is_score_test:
        raise ValueError(f"firth_threshold={firth_threshold!r} needs test='score', not test={test!r}")
    if covariate_names is not None and covariates is None:
        raise ValueError(f"covariate_names={covariate_names!r} selects columns of covariates, which is None")
    options = ScanOptions(
        is_binary,
        is_score_test,
        _check_fraction(firth_threshold, "firth_threshold", 1),
        _check_fraction(min_maf, "min_maf", 0.5),
        check_number(min_mac, "min_mac"),
        _check_fraction(max_missing, "max_missing", 1),
        threads,
    )
    progress = check_flag(progress, "progress")
    arguments = ScanArguments(
        G, y, covariates, _check_names(traits, "traits"), _check_names(covariate_names, "covariate_names")
    )
    drivers = [ScanDriver(scan_input, options) for scan_input in prepare_scan_inputs(arguments, is_binary)]
    n_tests = sum(driver.results.status_codes.size for driver in drivers)
    with open_progress_bar(progress, n_tests, " tests") as advance_progress:
        for driver in drivers:
            driver.test_variants(advance_progress)
    return _build_result(drivers, family)


def _check_choice(value: object, argument_name: str, choices: tuple[str, str]) -> str:
    if not isinstance(value, str) or value not in choices:
        error_type = ValueError if isinstance(value, str) else TypeError
        raise error_type(f"a scan's {argument_name} must be {choices[0]!r} or {choices[1]!r}, not {value!r}")
    return value


def _check_fraction(value: object, argument_name: str, maximum: float) -> float:
    if (fraction := check_number(value, argument_name)) > maximum:
        raise ValueError(f"{argument_name} must be a fraction from 0 to {maximum}, not {value}")
    return fraction


def _check_names(value: object, argument_name: str) -> list[str] | None:
    if value is None:
        return None
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument_name} must be a column name or a list of them, not {value!r}")
    if repeated_names := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{argument_name} lists {repeated_names[0]!r} more than once")
    return list(map(str, names))


def _build_result(drivers: list[ScanDriver], family: ScanFamily) -> ScanResult:
    def concatenate(arrays: list[Any], axis: int = 0) -> Any:
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)

    scan_input, buffers = drivers[0].scan_input, [driver.results for driver in drivers]
    trait_index = 0 if scan_input.is_single_target else slice(None)
    coef, std_errors, n_obs, test_df, mean_call = concatenate([buffer.values for buffer in buffers], 1)[
        ..., trait_index
    ]
    score_statistics = None
    if drivers[0].options.is_score_test:
        score_statistics = concatenate([buffer.score_statistics for buffer in buffers])[:, trait_index]
    tables = [driver.scan_input.genotypes.variants or {} for driver in drivers]
    return ScanResult(
        codes=concatenate([buffer.status_codes for buffer in buffers])[:, trait_index],
        estimates=coef,
        std_errors=std_errors,
        n_obs=n_obs,
        test_df=test_df,
        mean_call=mean_call,
        score_statistics=score_statistics,
        family=family,
        trait_names=scan_input.trait_names,
        variant_names=scan_input.genotypes.variant_names,
        variant_columns=tuple(tables[0]),
        **{name: concatenate([table[name] for table in tables]) for name in tables[0]},
    )
