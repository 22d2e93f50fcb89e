from fastreg._gwas.genotype_block import GenotypeBlock, ScanResultBuffer, VariantFilter
from fastreg._gwas.variant_sums import VariantSums

class LinearScan:
    variants_per_block: int
    def __init__(
        self,
        sums: VariantSums,
        covariate_noise: float,
        traits: list[int],
        variant_filter: VariantFilter,
        results: ScanResultBuffer,
    ) -> None: ...
    def test_block(self, genotypes: GenotypeBlock, first_variant: int) -> None: ...
