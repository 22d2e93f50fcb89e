"""Validate absorbed effects and instruments, given as options or after the bars of a formula."""

from fastreg._columns.data_arguments import DataArguments
from fastreg._columns.frame_adapters import as_frame
from fastreg._model.specification import ModelSpec
from fastreg._streaming.stream_types import is_stream
lazy from fastreg._design.key_arguments import KeyNames
lazy from fastreg._formula.formula_parts import split_formula


def resolve_panel_arguments(arguments: DataArguments, spec: ModelSpec) -> DataArguments:
    """Return `arguments` with the parts after the bars of a formula as options."""
    if isinstance(arguments.X, str) and "|" in arguments.X and not _is_column_name(arguments):
        arguments = _move_formula_parts(arguments)
    if arguments.endogenous is not None or arguments.instruments is not None:
        _check_instruments(arguments, spec)
    if (
        spec.covariance.kind == "HAC"
        and arguments.time is None
        and is_stream(arguments.X, arguments.data, False)
    ):
        raise ValueError("cov_type='HAC' on a stream needs time, because its chunks may come in any order")
    if arguments.absorb is not None:
        _check_absorb(arguments, spec)
    return arguments


def _is_column_name(arguments: DataArguments) -> bool:
    if "~" in arguments.X or is_stream(None, arguments.data, False):
        return False
    frame = as_frame(arguments.data, "data")
    return frame is not None and arguments.X in frame.names


def _move_formula_parts(arguments: DataArguments) -> DataArguments:
    parts = split_formula(arguments.X)
    options = {
        "absorb": KeyNames(parts.absorbed) or None,
        "endogenous": parts.endogenous,
        "instruments": parts.instruments,
    }
    options = {name: value for name, value in options.items() if value is not None}
    for name in options:
        if getattr(arguments, name) is not None:
            raise ValueError(f"{name} is given both after a bar of the formula and as {name}=; give it once")
    return arguments._replace(X=parts.model, **options)


def _check_absorb(arguments: DataArguments, spec: ModelSpec) -> None:
    if not spec.penalty.is_uniform_ridge:
        raise ValueError("absorb cannot be combined with l1, penalty_factors, standardize or bounds")
    if not spec.family.is_linear and (spec.penalty or spec.method == "Firth"):
        option = "l2" if spec.penalty else "firth=True"
        raise ValueError(
            f"absorb cannot be combined with {option} for family={spec.family.name!r}; write the factors as "
            "C(name) in the formula instead"
        )
    if spec.covariance.kind in ("HC2", "HC3"):
        raise ValueError(
            f"cov_type={spec.covariance.kind!r} needs each row's leverage, which absorbed effects do not give; "
            "use cov_type='HC1' or clusters, or write the factors as C(name) in the formula"
        )
    if not spec.family.is_linear and is_stream(arguments.X, arguments.data, False):
        raise ValueError(
            f"absorb on a stream needs least squares, not family={spec.family.name!r} with "
            f"link={spec.family.link!r}; collect the rows in memory"
        )


def _check_instruments(arguments: DataArguments, spec: ModelSpec) -> None:
    if arguments.endogenous is None or arguments.instruments is None:
        absent = "endogenous" if arguments.endogenous is None else "instruments"
        raise ValueError(
            f"two-stage least squares needs both endogenous and instruments, but {absent} is None"
        )
    if not spec.family.is_linear:
        raise ValueError(
            f"instruments need least squares, not family={spec.family.name!r} with link={spec.family.link!r}"
        )
    if spec.penalty:
        raise ValueError("instruments cannot be combined with a penalty")
    if not spec.estimates_dispersion:
        raise ValueError(f"instruments cannot be combined with dispersion={spec.dispersion!r}")
