# Writes path_reference.json: simulated data, and what cv.glmnet reports for them at a tight tolerance.
# Run from this directory: Rscript make_path_reference.R   (needs glmnet and jsonlite)

library(glmnet)
glmnet.control(fdev = 0, devmax = 1, thresh = 1e-18, maxit = 1e7, epsnr = 1e-14, mxitnr = 200)

set.seed(17)
n <- 90
Z <- matrix(rnorm(n * 5), n) + 0.7 * rnorm(n)
signal <- drop(Z %*% c(0.6, -0.5, 0.2, 0, 0))
data <- list(
  X = round(sweep(Z + 2, 2, c(1, 10, 0.1, 1, 3), "*"), 3),
  real = round(signal + rnorm(n), 3),
  binary = rbinom(n, 1, plogis(2 * signal)),
  count = rpois(n, exp(0.5 + signal)),
  positive = round(rgamma(n, 5, 5 / exp(signal)), 3),
  weights = round(runif(n, 0.5, 2), 2),
  offset = round(rnorm(n, 0, 0.2), 3),
  folds = sample(rep(1:4, c(15, 20, 25, 30)))
)

# glmnet rescales penalty factors to a mean of 1, and its Gaussian ridge term by sd(y). These cases need neither.
cases <- list(
  list(name = "lasso", outcome = "real", options = list(family = "gaussian")),
  list(name = "weighted, raw scale", outcome = "real", options = list(weights = TRUE, standardize = FALSE)),
  list(name = "factors", outcome = "real", options = list(penalty_factors = c(0, 2, 1, 0.5, 1.5))),
  list(name = "logistic elastic net", outcome = "binary", options = list(family = "binomial", l1_ratio = 0.5)),
  list(name = "poisson", outcome = "count", options = list(family = "poisson", weights = TRUE, offset = TRUE)),
  list(name = "bounds", outcome = "count", options = list(family = "poisson", bounds = c(-0.02, 0.4))),
  list(name = "gamma", outcome = "positive", options = list(family = "gamma"))
)

fit_case <- function(case) {
  options <- case$options
  family <- options$family %||% "gaussian"
  weights <- if (isTRUE(options$weights)) data$weights else rep(1, n)
  bounds <- options$bounds %||% c(-Inf, Inf)
  arguments <- list(
    data$X, data[[case$outcome]],
    family = if (family == "gamma") Gamma("log") else family, weights = weights,
    offset = if (isTRUE(options$offset)) data$offset, alpha = options$l1_ratio %||% 1,
    standardize = options$standardize %||% TRUE, penalty.factor = options$penalty_factors %||% rep(1, 5),
    lower.limits = bounds[1], upper.limits = bounds[2]
  )
  lambda <- do.call(glmnet, c(arguments, list(nlambda = 12, lambda.min.ratio = 0.01)))$lambda
  cv <- do.call(cv.glmnet, c(arguments, list(lambda = lambda, foldid = data$folds)))
  c(case, list(
    penalties = lambda * sum(weights), params = unname(t(as.matrix(coef(cv$glmnet.fit)))),
    cv_mean = cv$cvm, cv_std_error = cv$cvsd, best_index = cv$index[1] - 1, one_se_index = cv$index[2] - 1
  ))
}

reference <- list(glmnet = format(packageVersion("glmnet")), data = data, cases = lapply(cases, fit_case))
writeLines(jsonlite::toJSON(reference, auto_unbox = TRUE, digits = I(10)), "path_reference.json")
