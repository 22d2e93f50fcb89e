from fastreg._engine.thread_pool import ExecutionContext
from fastreg._gwas.genotype_block import GenotypeBlock, ScanResultBuffer, VariantFilter
from fastreg._model.specification import ModelSpec
from fastreg._utils.array_types import Floats

class LogisticNullModel:
    def __init__(
        self,
        columns: Floats,
        params: Floats,
        total_curvature: float,
        mean_deviance: float,
        covariate_noise: float,
    ) -> None: ...

class LogisticScan:
    variants_per_block: int
    def __init__(
        self,
        null_model: LogisticNullModel,
        spec: ModelSpec,
        trait: int,
        variant_filter: VariantFilter,
        results: ScanResultBuffer,
        context: ExecutionContext,
    ) -> None: ...
    def test_block(self, genotypes: GenotypeBlock, first_variant: int) -> None: ...
