from fastreg._gwas.genotype_block import GenotypeBlock, ScanResultBuffer, VariantFilter
from fastreg._gwas.logistic_scan import LogisticNullModel
from fastreg._gwas.variant_sums import VariantSums
from fastreg._model.specification import ModelSpec

class ScoreScan:
    variants_per_block: int
    def __init__(
        self,
        sums: VariantSums,
        null_model: LogisticNullModel,
        spec: ModelSpec,
        min_firth_statistic: float,
        trait: int,
        variant_filter: VariantFilter,
        results: ScanResultBuffer,
    ) -> None: ...
    def test_block(self, genotypes: GenotypeBlock, first_variant: int) -> None: ...
