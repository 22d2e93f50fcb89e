"""The validated options of a scan."""

from typing import NamedTuple


class ScanOptions(NamedTuple):
    is_binary: bool
    is_score_test: bool
    firth_threshold: float
    min_maf: float
    min_mac: float
    max_missing: float
    threads: int | None
