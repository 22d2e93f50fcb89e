"""The result of `scan`."""

import os
import reprlib
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
lazy import pandas
lazy from numpy.typing import NDArray
lazy from scipy import special

from fastreg._results.batch_result import BatchResult, set_read_only
from fastreg._results.cached_property import cached_readonly, cached_readonly_no_warnings
from fastreg._utils.array_types import Floats
from fastreg._utils.optional_imports import import_optional_dependency
from fastreg._utils.public_module import set_public_module
lazy from fastreg._serialization import pickle_state
lazy from fastreg._serialization.gwas_ssf import write_gwas_ssf
lazy from fastreg._serialization.json_file import write_document
lazy from fastreg._serialization.scan_codec import serialize_scan

type ScanFamily = Literal["gaussian", "binomial"]
# The keys of the state whose arrays have an entry for each test.
_TEST_ARRAYS = ("codes", "n_obs", "estimates", "std_errors", "test_df", "mean_call", "score_statistics")


@set_public_module
class ScanResult(BatchResult):
    """One test for each variant and trait. Arrays have shape (variants,), or (variants, traits).

    Examples
    --------
    >>> import fastreg as fr
    >>> result = fr.scan([[0, 1], [1, 1], [2, 1], [1, 1]], [0.9, 2.0, 3.1, 2.2])
    >>> result
    <ScanResult: gaussian, 2 variants, 1 trait; 1 ok, 1 aliased>
    >>> result.effect_allele_frequency
    array([0.5, 0.5])
    """

    __slots__ = (
        "_coef", "_family", "_mean_call", "_score_statistics", "_std_errors", "_test_df", "_trait_names",
        "_variant_indices", "_variant_names", "_variants",
    )  # fmt: skip
    # Indexing gives a subset and takes no single position, so it must not stand in for iteration.
    __iter__ = None

    def __init__(
        self,
        *,
        codes: NDArray[np.int8],
        n_obs: Floats,
        estimates: Floats,
        std_errors: Floats,
        test_df: Floats,
        mean_call: Floats,
        family: ScanFamily,
        trait_names: tuple[str, ...],
        variant_names: tuple[str, ...] | None,
        variant_columns: tuple[str, ...],
        score_statistics: Floats | None = None,
        variant_indices: NDArray[np.intp] | None = None,
        **variant_arrays: np.ndarray,
    ) -> None:
        """`variant_arrays` has the fileset's column of each name in `variant_columns`, if there is a fileset.

        `score_statistics` is None for Wald tests, and `variant_indices` is None unless this is a subset.
        """
        super().__init__(codes, n_obs)
        set_read_only(
            estimates,
            std_errors,
            test_df,
            mean_call,
            score_statistics,
            variant_indices,
            *variant_arrays.values(),
        )
        self._coef = estimates
        self._std_errors = std_errors
        self._test_df = test_df
        self._mean_call = mean_call
        self._score_statistics = score_statistics
        self._variant_indices = variant_indices
        self._family = family
        self._trait_names = trait_names
        self._variant_names = variant_names
        self._variants = {name: variant_arrays[name] for name in variant_columns}

    def _dump_state(self) -> pickle_state.State:
        return {
            **super()._dump_state(),
            "estimates": self._coef,
            "std_errors": self._std_errors,
            "test_df": self._test_df,
            "mean_call": self._mean_call,
            "score_statistics": self._score_statistics,
            "variant_indices": self._variant_indices,
            "family": self._family,
            "trait_names": self._trait_names,
            "variant_names": self._variant_names,
            "variant_columns": tuple(self._variants),
            **self._variants,
        }

    def _load_state(self, state: pickle_state.State) -> None:
        ScanResult.__init__(self, **state)

    def __getitem__(
        self, key: str | slice | Sequence[int] | NDArray[np.bool_] | NDArray[np.integer]
    ) -> ScanResult:
        """The tests of the variants that a mask, a slice or positions select, or those of the trait named `key`.

        A mask with a trait axis keeps the variants that it selects for any trait.

        Examples
        --------
        >>> import fastreg as fr
        >>> result = fr.scan([[1, 0], [0, 1], [1, 2], [0, 1], [0, 0]], [1.0, 3.1, 5.0, 2.9, 1.0])
        >>> result[result.p_values < 0.01].variant_indices
        array([1])
        """
        state = self._dump_state()
        if isinstance(key, str):
            if key not in self._trait_names:
                raise KeyError(f"{key!r} is not one of the traits {reprlib.repr(self._trait_names)}")
            index: Any = (slice(None), self._trait_names.index(key))[: self._coef.ndim]
            state["trait_names"] = (key,)
        else:
            index = self._convert_to_positions(key)
            state |= {name: values[index] for name, values in self._variants.items()}
            state["variant_indices"] = self.variant_indices[index]
            if self._variant_names is not None:
                state["variant_names"] = tuple(self._variant_names[j] for j in index.tolist())
        state |= {name: state[name][index].copy() for name in _TEST_ARRAYS if state[name] is not None}
        return ScanResult(**state)

    def _convert_to_positions(self, key: object) -> NDArray[np.intp]:
        if isinstance(key, slice):
            return np.arange(len(self))[key]
        selector = np.asarray(key)
        if selector.dtype == bool:
            if selector.shape not in ((len(self),), self._coef.shape):
                raise IndexError(
                    f"the mask has the shape {selector.shape}, but the tests have {self._coef.shape}"
                )
            return np.flatnonzero(selector if selector.ndim == 1 else selector.any(axis=1))
        if selector.ndim != 1 or (selector.size and selector.dtype.kind not in "iu"):
            raise TypeError(
                f"index a scan by a mask, a slice, a list of positions or a trait's name, not by {reprlib.repr(key)}"
            )
        return np.arange(len(self))[selector.astype(np.intp)]

    def __repr__(self) -> str:
        dimensions = (len(self), "variant"), (len(self.trait_names), "trait")
        shape = ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for count, noun in dimensions)
        return f"<ScanResult: {self.family}, {shape}; {self._format_status_counts()}>"

    @property
    def family(self) -> ScanFamily:
        return self._family

    @property
    def test(self) -> Literal["wald", "score"]:
        return "wald" if self._score_statistics is None else "score"

    @property
    def trait_names(self) -> tuple[str, ...]:
        return self._trait_names

    @property
    def coef(self) -> Floats:
        """The effect of one more copy of the effect allele on the trait, or on its log odds."""
        return self._coef

    @property
    def _estimates(self) -> Floats:
        return self._coef

    @property
    def std_errors(self) -> Floats:
        return self._std_errors

    @property
    def test_df(self) -> Floats:
        """The degrees of freedom of each t test, or infinity for z tests."""
        return self._test_df

    @property
    def t_values(self) -> Floats:
        """The t or z statistics. For a score test, the normal quantile of each p-value, with the score's sign."""
        return super().t_values if self._score_statistics is None else self._score_statistics

    def conf_int(self, level: float = 0.95) -> Floats:
        """Wald intervals for `coef`, with an axis for the two bounds after that of the variants."""
        return self._compute_intervals(level, bounds_axis=1)

    @cached_readonly_no_warnings
    def genomic_inflation(self) -> float | Floats:
        """Lambda: the median chi-square of the p-values over its value under the null, for each trait."""
        p_values = self.p_values.reshape(len(self), len(self._trait_names))
        tested_p_values = (column[~np.isnan(column)] for column in p_values.T)
        medians = [np.median(special.ndtri(p / 2) ** 2) if len(p) else np.nan for p in tested_p_values]
        return np.reshape(medians, self._coef.shape[1:]) / special.ndtri(0.25) ** 2

    @cached_readonly
    def variant_indices(self) -> NDArray[np.intp]:
        """The position of each variant in the whole scan, which a subset keeps."""
        return np.arange(len(self)) if self._variant_indices is None else self._variant_indices

    @cached_readonly_no_warnings
    def effect_allele_frequency(self) -> Floats:
        """Half the mean genotype call over the samples of each test."""
        return self._mean_call / 2

    @property
    def variants(self) -> dict[str, np.ndarray] | None:
        """A fileset's "chromosome", "id", "position", "effect_allele" and "other_allele", or None."""
        return dict(self._variants) or None

    def to_frame(self) -> pandas.DataFrame:
        """A pandas DataFrame with a row for each test, ordered by trait and then by variant."""
        import_optional_dependency("pandas", "to_frame()")
        labels: dict[str, Any] = self.variants or {}
        if not labels:
            labels["variant"] = self._variant_names or self.variant_indices
        columns: dict[str, Any] = {
            name: np.tile(values, len(self.trait_names)) for name, values in labels.items()
        }
        if self.coef.ndim == 2:
            columns = {"trait": np.repeat(np.array(self.trait_names, object), len(self))} | columns
        by_test: dict[str, np.ndarray] = {
            "effect_allele_frequency": self.effect_allele_frequency,
            "n_obs": self.n_obs,
            "coef": self.coef,
            **self._get_test_columns(),
        }
        columns |= {name: values.T.flatten() for name, values in by_test.items()}
        columns["status"] = self._build_status_column(self._status_codes.T.ravel())
        return pandas.DataFrame(columns, copy=False)

    def write_summary_statistics(self, path: str | os.PathLike[str]) -> None:
        """Write the tests of one trait as a GWAS-SSF table, which is compressed if `path` ends in .gz or .zst.

        Variants without a test are left out. An existing file is replaced only once the new one is complete.
        """
        if not self._variants:
            raise ValueError(
                "GWAS-SSF needs each variant's position and alleles, which a scan of an array lacks; use to_frame()"
            )
        if len(self._trait_names) > 1:
            raise ValueError(
                f"a GWAS-SSF file holds one trait, but this scan has {len(self._trait_names)}; "
                f"select one, as in result[{self._trait_names[0]!r}]"
            )
        statistics = (
            self._coef,
            self._std_errors,
            self.effect_allele_frequency,
            self.log10_p_values,
            self._n_obs,
        )
        write_gwas_ssf(path, self._variants, *(values.ravel() for values in statistics))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result to `path`, for `fastreg.load`. The file holds no code, and is replaced atomically."""
        write_document(path, "scan", serialize_scan(self._dump_state()))
