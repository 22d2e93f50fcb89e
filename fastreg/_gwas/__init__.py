"""Association scans: genotype and phenotype input, and one test for each variant."""
