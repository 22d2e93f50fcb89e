# Writes family_reference.json: simulated data, and what glm.nb and multinom report for them.
# Run from this directory: Rscript make_family_reference.R   (needs MASS, nnet, sandwich, marginaleffects and jsonlite)

set.seed(19)
n <- 90
d <- data.frame(x = round(rnorm(n), 2), z = round(runif(n, 1, 4), 2), g = sample(c("a", "b", "c"), n, TRUE))
d$w <- sample(1:3, n, TRUE)
d$exposure <- round(runif(n, 0.5, 3), 2)
d$cluster <- sample(12, n, TRUE)
d$count <- rnbinom(n, size = 2, mu = d$exposure * exp(1 + 0.5 * d$x + 0.4 * (d$g == "b")))
utility <- cbind(0, 0.8 * d$x, 0.5 * d$z - 1 - 0.7 * (d$g == "c"), -0.6 * d$x) - log(-log(matrix(runif(4 * n), n)))
d$choice <- c("bike", "bus", "car", "walk")[max.col(utility)]

describe_theta_fit <- function(formula, weights = NULL, link = "log") {
  d$prior <- if (is.null(weights)) rep(1, n) else d[[weights]]
  control <- glm.control(epsilon = 1e-15, maxit = 200)
  fit <- suppressWarnings(do.call(MASS::glm.nb, list(
    as.formula(formula), d, weights = d$prior, link = as.name(link), control = control,
    mustart = rep(mean(d$count), n)
  )))
  # fit$SE.theta is computed before the last step in theta, which may be 1e-4.
  theta <- MASS::theta.ml(d$count, fitted(fit), sum(d$prior), d$prior, limit = 50, eps = 1e-11)
  list(
    formula = formula, weights = weights, link = link,
    expected = list(
      params = unname(coef(fit)), std_errors = unname(sqrt(diag(vcov(fit)))), theta = fit$theta,
      theta_std_error = attr(theta, "SE"), deviance = fit$deviance, null_deviance = fit$null.deviance,
      loglik = as.numeric(logLik(fit)), aic = AIC(fit), bic = BIC(fit)
    ),
    hc0 = unname(sqrt(diag(sandwich::sandwich(fit)))),
    clustered = unname(sqrt(diag(sandwich::vcovCL(fit, d$cluster, type = "HC1"))))
  )
}

describe_multinomial_fit <- function(formula, weights = NULL) {
  d$prior <- if (is.null(weights)) rep(1, n) else d[[weights]]
  fit <- do.call(nnet::multinom, list(
    as.formula(formula), d, weights = d$prior, Hess = TRUE, reltol = 1e-16, maxit = 1000, trace = FALSE
  ))
  effects <- marginaleffects::avg_slopes(fit, newdata = d, wts = "prior", numderiv = "richardson")
  list(
    formula = formula, weights = weights,
    expected = list(params = unname(t(coef(fit))), cov = unname(vcov(fit)), deviance = fit$deviance, aic = fit$AIC),
    probabilities = unname(head(fitted(fit), 4)),
    effects = as.data.frame(effects)[c("term", "contrast", "group", "estimate", "std.error")]
  )
}

format_json <- function(value, digits) jsonlite::toJSON(value, auto_unbox = TRUE, digits = digits, null = "null")
format_cases <- function(cases) paste(sapply(cases, format_json, I(11)), collapse = ",\n")
theta_cases <- list(
  describe_theta_fit("count ~ x + g"),
  describe_theta_fit("count ~ x + g", "w"),
  describe_theta_fit("count ~ x + z + offset(log(exposure))"),
  describe_theta_fit("count ~ 0 + z + x"),
  describe_theta_fit("count ~ g + exposure", link = "identity")
)
multinomial_cases <- list(
  describe_multinomial_fit("choice ~ x + g"),
  describe_multinomial_fit("choice ~ x + log(z)", "w"),
  describe_multinomial_fit("choice ~ 0 + x + z")
)
versions <- paste0(R.version.string, ", MASS ", packageVersion("MASS"), ", nnet ", packageVersion("nnet"))
writeLines(c(
  paste0('{"made_by": "', versions, '",'),
  paste0('"data": ', format_json(as.list(d), NA), ","),
  '"theta": [', format_cases(theta_cases), "],",
  '"multinomial": [', format_cases(multinomial_cases), "]}"
), "family_reference.json")
