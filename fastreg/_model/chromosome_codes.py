"""The spellings of the sex chromosomes and the mitochondrion in PLINK files."""

# The numeric codes are those of the human genome, as in PLINK. "XY" is the pseudo-autosomal part of X.
_NAME_BY_CODE = {
    **dict.fromkeys(["X", "0X", "23"], "X"),
    **dict.fromkeys(["Y", "0Y", "24"], "Y"),
    **dict.fromkeys(["XY", "PAR1", "PAR2", "25"], "XY"),
    **dict.fromkeys(["M", "0M", "MT", "26"], "MT"),
}


def normalize_chromosome(code: str) -> str:
    """Return "X", "Y", "XY", "MT", the number of an autosome without "chr", or else `code` itself."""
    name = code.upper().removeprefix("CHR")
    return _NAME_BY_CODE.get(name, name if name.isdecimal() else code)
