# Writes reference.json: simulated data, and what lm, glm and sandwich report for them.
# Run from this directory: Rscript make_reference.R   (needs sandwich, MASS, statmod and jsonlite)

set.seed(20)
n <- 48
d <- data.frame(x0 = round(runif(n, -1, 1), 2), x1 = round(rnorm(n, 5, 0.6), 2), x2 = rbinom(n, 1, 0.4))
signal <- 0.4 * d$x0 - 0.2 * (d$x1 - 5) + 0.3 * d$x2
d$precision <- round(runif(n, 0.3, 3), 2)
d$whole <- sample(1:4, n, TRUE)
d$with_zeros <- d$whole * (seq_len(n) %% 5 != 0)
d$shift <- round(runif(n, 0, 0.04), 3)
d$cluster <- sample(9, n, TRUE)
d$real <- round(1 + 3 * signal + rnorm(n) * (1 + d$x2), 3)
d$positive <- round(rgamma(n, 8, 8 / exp(0.3 + signal)), 3)
d$count <- rnbinom(n, size = 6, mu = exp(1.8 + signal))
d$binary <- rbinom(n, 1, plogis(2 * signal))
d$trials <- sample(5:20, n, TRUE)
d$share <- rbinom(n, d$trials, plogis(signal - 0.6)) / d$trials
d$claims <- d$positive * rpois(n, 1.2)

get_r_link <- function(link) if (link == "inverse_squared") "1/mu^2" else link
link_power <- c(identity = 1, log = 0, inverse = -1, inverse_squared = -2)

make_r_family <- function(case) {
  link <- make.link(get_r_link(case$link))
  quasi <- !is.null(case$dispersion)
  switch(case$family,
    gaussian = gaussian(link),
    binomial = if (quasi) quasibinomial(link) else binomial(link),
    poisson = if (quasi) quasipoisson(link) else poisson(link),
    gamma = Gamma(link),
    inverse_gaussian = inverse.gaussian(link),
    negative_binomial = MASS::negative.binomial(case$shape, link),
    tweedie = statmod::tweedie(case$shape, link_power[[case$link]])
  )
}

# A frequency weight repeats the row and a zero weight excludes it, so R is given those rows.
select_case_rows <- function(case) {
  rows <- d
  rows$y <- d[[case$y]]
  rows$w <- if (is.null(case$weights)) 1 else d[[case$weights]]
  rows$o <- if (is.null(case$offset)) 0 else d[[case$offset]]
  if (is.null(case$weight_kind)) return(rows[rows$w > 0, ])
  transform(rows[rep(seq_len(n), rows$w), ], w = 1)
}

# glm stops on the deviance, which is flat at the optimum, so it is restarted until the estimates converge.
fit_converged_glm <- function(formula, family, rows) {
  environment(formula) <- environment()
  # R's default start is outside the domain of the inverse squared link.
  slopes <- attr(terms(formula), "term.labels")
  start <- if (family$link == "1/mu^2") c(mean(rows$y)^-2, numeric(length(slopes)))
  for (restart in 1:12) {
    fit <- glm(formula, family, rows, weights = w, offset = o, start = start, epsilon = 1e-13, maxit = 200)
    start <- coef(fit)
  }
  fit
}

compute_reference <- function(case) {
  rows <- select_case_rows(case)
  intercept <- is.null(case$intercept)
  formula <- if (intercept) y ~ x0 + x1 + x2 else y ~ 0 + x0 + x1 + x2
  first_rows <- rows[1:3, ]
  if (case$call == "ols") {
    fit <- lm(formula, rows, weights = w, offset = o)
    # summary.lm of R 4.2 counts the offset as explained variation; later versions subtract it.
    s <- summary(lm(update(formula, I(y - o) ~ .), rows, weights = w))
    f <- unname(s$fstatistic)
    statistics <- list(
      r2 = s$r.squared, adj_r2 = s$adj.r.squared, sigma = s$sigma, dispersion = s$sigma^2,
      f_statistic = f[1], f_p_value = pf(f[1], f[2], f[3], lower.tail = FALSE),
      null_deviance = deviance(fit) / (1 - s$r.squared), conf_int = unname(confint(fit, level = 0.9)),
      confidence = unname(predict(fit, first_rows, interval = "confidence", level = 0.9)[, 2:3]),
      prediction = unname(predict(fit, first_rows, interval = "prediction", level = 0.9, weights = 1)[, 2:3])
    )
  } else {
    family <- make_r_family(case)
    fit <- fit_converged_glm(formula, family, rows)
    has_known_dispersion <- is.null(case$dispersion) &&
      case$family %in% c("binomial", "poisson", "negative_binomial")
    s <- summary(fit, dispersion = if (has_known_dispersion) 1)
    quantile <- qt(0.95, if (has_known_dispersion) Inf else df.residual(fit))
    linear <- predict(fit, first_rows, se.fit = TRUE, dispersion = s$dispersion)
    bounds <- family$linkinv(linear$fit + quantile * linear$se.fit %o% c(-1, 1))
    statistics <- list(
      dispersion = s$dispersion, pearson_chi2 = sum(residuals(fit, "pearson")^2),
      null_deviance = if (intercept) deviance(fit_converged_glm(y ~ 1, family, rows)) else fit$null.deviance,
      conf_int = unname(coef(fit) + quantile * coef(s)[, 2] %o% c(-1, 1)),
      confidence = unname(t(apply(bounds, 1, sort)))
    )
  }
  compute_std_errors <- function(cov) unname(sqrt(diag(cov)))
  robust <- sapply(paste0("HC", 0:3), function(k) compute_std_errors(sandwich::vcovHC(fit, k)), simplify = FALSE)
  robust$clusters <- compute_std_errors(sandwich::vcovCL(fit, rows$cluster, type = "HC1"))
  kinds <- c("response", "pearson", "deviance")
  has_likelihood <- is.null(case$dispersion) && case$family != "tweedie"
  list(
    options = case,
    values = c(statistics[!names(statistics) %in% c("conf_int", "confidence", "prediction")], list(
      params = unname(coef(fit)), std_errors = unname(coef(s)[, 2]), t_values = unname(coef(s)[, 3]),
      p_values = unname(coef(s)[, 4]), n_obs = nrow(rows), df_resid = df.residual(fit), rank = fit$rank,
      deviance = deviance(fit), loglik = if (has_likelihood) c(logLik(fit)) else NA,
      aic = if (has_likelihood) AIC(fit) else NA, bic = if (has_likelihood) BIC(fit) else NA
    )),
    intervals = statistics[names(statistics) %in% c("conf_int", "confidence", "prediction")],
    robust = robust,
    residuals = sapply(kinds, function(kind) unname(residuals(fit, kind)[1:3]), simplify = FALSE)
  )
}

make_glm_case <- function(family, link, y, ...) list(call = "glm", family = family, link = link, y = y, ...)
default_link_cases <- list(
  list(call = "ols", family = "gaussian", link = "identity", y = "real"),
  make_glm_case("gaussian", "identity", "real"),
  make_glm_case("binomial", "logit", "binary"),
  make_glm_case("poisson", "log", "count"),
  make_glm_case("gamma", "log", "positive"),
  make_glm_case("inverse_gaussian", "log", "positive"),
  make_glm_case("negative_binomial", "log", "count", shape = 2.5),
  make_glm_case("tweedie", "log", "claims", shape = 1.5)
)
other_link_cases <- c(
  lapply(c("log", "inverse"), make_glm_case, family = "gaussian", y = "positive"),
  lapply(c("probit", "cloglog"), make_glm_case, family = "binomial", y = "binary"),
  lapply(c("identity", "inverse"), make_glm_case, family = "poisson", y = "count"),
  lapply(c("identity", "inverse"), make_glm_case, family = "gamma", y = "positive"),
  lapply(c("identity", "inverse", "inverse_squared"), make_glm_case, family = "inverse_gaussian", y = "positive"),
  list(
    make_glm_case("negative_binomial", "identity", "count", shape = 7),
    make_glm_case("tweedie", "inverse", "positive", shape = 2.6)
  )
)
add_weights_and_offset <- function(case) {
  c(case, weights = if (case$family == "binomial") "whole" else "precision", offset = "shift")
}
cases <- c(
  default_link_cases, other_link_cases, lapply(c(default_link_cases, other_link_cases), add_weights_and_offset),
  lapply(default_link_cases, c, weights = "with_zeros"),
  lapply(default_link_cases, c, weights = "with_zeros", weight_kind = "frequency", offset = "shift"),
  lapply(default_link_cases, c, intercept = FALSE, offset = "shift"),
  lapply(
    c("logit", "probit", "cloglog", "log", "identity"), make_glm_case,
    family = "binomial", y = "share", weights = "trials"
  ),
  list(
    make_glm_case("poisson", "log", "count", dispersion = "pearson"),
    make_glm_case("binomial", "logit", "share", weights = "trials", dispersion = "pearson"),
    make_glm_case("negative_binomial", "log", "count", shape = 2.5, dispersion = "pearson")
  )
)

format_json <- function(value, digits) jsonlite::toJSON(value, auto_unbox = TRUE, digits = digits, na = "null")
versions <- paste0(R.version.string, ", sandwich ", packageVersion("sandwich"))
writeLines(c(
  paste0('{"made_by": "', versions, '",'),
  paste0('"data": ', format_json(as.list(d), NA), ","),
  '"cases": [',
  paste(sapply(cases, function(case) format_json(compute_reference(case), I(12))), collapse = ",\n"), "]}"
), "reference.json")
