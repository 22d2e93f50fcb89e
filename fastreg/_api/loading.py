"""Load a saved fit or accumulator."""

import os

from fastreg._api.accumulator import Accumulator, create_accumulator
from fastreg._results.fit_factory import create_fit
from fastreg._results.single_fit import Fit
from fastreg._utils.public_module import set_public_module
lazy from fastreg._results.grouped_fits import GroupedFits
lazy from fastreg._results.path_fit import PathFit
lazy from fastreg._results.rolling_fits import RollingFits
lazy from fastreg._results.scan_result import ScanResult
lazy from fastreg._serialization.accumulator_codec import read_gram_statistics
lazy from fastreg._serialization.batch_codec import read_batch
lazy from fastreg._serialization.fit_codec import read_fit
lazy from fastreg._serialization.json_file import read_document
lazy from fastreg._serialization.path_codec import read_path
lazy from fastreg._serialization.scan_codec import read_scan


@set_public_module
def load(
    path: str | os.PathLike[str],
) -> Fit | GroupedFits | RollingFits | PathFit | ScanResult | Accumulator:
    """Load the fit, the accumulator or any other result that its ``save`` wrote to `path`.

    Nothing in the file is executed as code, on loading or on prediction. A file that is corrupt, or has a
    newer format version, raises ValueError.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import fastreg as fr
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "fit.json")
    ...     fr.ols([0, 1, 2], [1, 3, 5]).save(path)
    ...     fr.load(path).predict([3]).round(6)
    array([7.])
    """
    try:
        kind, content = read_document(path)
        if kind == "grouped":
            return GroupedFits(**read_batch(kind, content))
        if kind == "rolling":
            return RollingFits(**read_batch(kind, content))
        if kind == "path":
            return PathFit(*read_path(content))
        if kind == "scan":
            return ScanResult(**read_scan(content))
        return (
            create_fit(*read_fit(content))
            if kind == "fit"
            else create_accumulator(read_gram_statistics(content))
        )
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)!r} {error}") from error
