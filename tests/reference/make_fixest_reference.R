# Writes fixest_reference.json: a simulated panel, and what fixest reports for it with its default corrections.
# Run from this directory: Rscript make_fixest_reference.R   (needs fixest and jsonlite)

library(fixest)
set.seed(18)
d <- expand.grid(year = 2001:2012, worker = 1:25)
d <- d[sort(sample(nrow(d), 260)), ]
n <- nrow(d)
d$firm <- sample(15, n, TRUE)
d$region <- (d$worker - 1) %/% 5
d$row <- seq_len(n)
shock <- rnorm(n) + rnorm(12)[d$year - 2000] + rnorm(25)[d$worker]
for (name in c("x", "z1", "z2", "z3")) d[[name]] <- round(rnorm(n) + rnorm(25)[d$worker] + rnorm(12)[d$year - 2000], 2)
d$d1 <- round(d$z1 + d$z2 + shock + rnorm(n), 2)
d$d2 <- round(d$z3 - d$z2 + rnorm(n), 2)
d$y <- round(d$x + d$d1 - d$d2 + shock * (1 + abs(d$x) / 3), 2)
d$count <- rpois(n, exp(1 + d$x / 4 + shock / 4))
d$w <- round(runif(n, 0.5, 2), 2)

make_case <- function(formula, vcov, ...) list(formula = formula, vcov = vcov, options = list(...))
two_way <- c("worker", "year")
cases <- list(
  make_case("y ~ x + d1", ~ worker + year, clusters = two_way),
  make_case("y ~ x + d1", ~ worker + year + firm, clusters = c(two_way, "firm"), weights = "w"),
  make_case("y ~ x + d1", ~ region^year, clusters = "region^year"),
  make_case("y ~ x + d1", NW(4) ~ row, cov_type = "HAC", max_lag = 4),
  make_case("y ~ x + d1", DK(2) ~ year, cov_type = "HAC", max_lag = 2, time = "year"),
  make_case("count ~ x + z1", ~ worker + year, clusters = two_way, family = "poisson"),
  make_case("count ~ x + z1", DK(3) ~ year, cov_type = "HAC", max_lag = 3, time = "year", family = "poisson"),
  make_case("y ~ x | d1 + d2 ~ z1 + z2 + z3", "iid"),
  make_case("y ~ x | d1 + d2 ~ z1 + z2 + z3", "hetero", cov_type = "HC1", weights = "w"),
  make_case("y ~ x | d1 ~ z1 + z2", ~ worker, clusters = "worker"),
  make_case("y ~ x + d1 | worker + year", ~ region, clusters = "region"),
  make_case("y ~ x + d1 | worker + year + firm", ~ worker + year, clusters = two_way),
  make_case("y ~ x + d1 | firm + region^year", ~ worker, clusters = "worker", weights = "w"),
  make_case("y ~ x + d1 | worker", DK(2) ~ year, cov_type = "HAC", max_lag = 2, time = "year"),
  make_case("count ~ x + z1 | worker", ~ worker + year, clusters = two_way, family = "poisson"),
  make_case("count ~ x | worker", DK(2) ~ year, cov_type = "HAC", max_lag = 2, time = "year", family = "poisson"),
  make_case("y ~ x | worker + year | d1 + d2 ~ z1 + z2 + z3", "iid"),
  make_case("y ~ x | worker + year | d1 ~ z1 + z2", ~ worker, clusters = "worker", weights = "w"),
  make_case("y ~ 1 | firm | d1 ~ z1", ~ worker + year, clusters = two_way)
)

fit_case <- function(case) {
  formula <- as.formula(case$formula)
  weights <- if (!is.null(case$options$weights)) d$w
  is_poisson <- !is.null(case$options$family)
  fit <- if (is_poisson) {
    fepois(formula, d, vcov = case$vcov, glm.tol = 1e-12, fixef.tol = 1e-10)
  } else {
    feols(formula, d, vcov = case$vcov, weights = weights, fixef.tol = 1e-10)
  }
  expected <- list(
    names = I(sub("^fit_", "", sub("(Intercept)", "Intercept", names(coef(fit)), fixed = TRUE))),
    params = I(unname(coef(fit))),
    std_errors = I(as.vector(se(fit)))
  )
  # fixest tests a clustered GLM by z, and fastreg by t.
  if (!is_poisson) expected$p_values <- I(as.vector(pvalue(fit)))
  if (isTRUE(fit$is_iv) || isTRUE(fit$iv)) {
    compute_f <- function(stage) wald(summary(stage, vcov = case$vcov), "^z", print = FALSE)$stat
    expected$first_stage_f <- lapply(fit$iv_first_stage, compute_f)
    if (identical(case$vcov, "iid")) expected$sargan <- fitstat(fit, "sargan")$sargan$stat
  }
  list(formula = case$formula, options = if (length(case$options)) case$options else setNames(list(), character()), expected = expected)
}

reference <- list(fixest = format(packageVersion("fixest")), data = as.list(d), cases = lapply(cases, fit_case))
writeLines(jsonlite::toJSON(reference, auto_unbox = TRUE, digits = NA), "fixest_reference.json")
