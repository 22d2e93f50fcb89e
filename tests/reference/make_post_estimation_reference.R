# Writes post_estimation_reference.json: simulated data, and R's tests, effects and diagnostics for models of them.
# Run from this directory: Rscript make_post_estimation_reference.R
# It needs car, marginaleffects, MASS, logistf, sandwich and jsonlite.
library(splines)

set.seed(19)
n <- 90
d <- data.frame(x = round(runif(n, 0.5, 4), 2), z = round(rnorm(n), 2), city = sample(c("Bergen", "Oslo", "Turku"), n, TRUE),
                flag = runif(n) < 0.45, dummy = rbinom(n, 1, 0.5), w = round(runif(n, 0.5, 3), 1),
                exposure = round(runif(n, 1, 3), 1), cluster = sample(15, n, TRUE), trials = sample(3:9, n, TRUE))
signal <- with(d, 0.3 * x - 0.4 * z + 0.5 * (city == "Oslo") * z + 0.4 * flag - 0.7)
d$real <- round(2 * signal + rnorm(n) * (1 + d$dummy), 3)
d$binary <- rbinom(n, 1, plogis(signal))
d$count <- rnbinom(n, size = 5, mu = d$exposure * exp(0.5 + signal))
d$positive <- round(rgamma(n, 5, 5 / exp(signal / 2)), 3)
d$successes <- rbinom(n, d$trials, plogis(signal))

make_case <- function(formula, nested, family = NULL, ...) list(formula = formula, nested = nested, family = family, options = list(...))
cases <- list(
  make_case("real ~ x + z * city + flag", "real ~ x + z"),
  make_case("real ~ z + dummy * city * flag", "real ~ z", weights = "w"),
  make_case("real ~ ns(x, df=3) + z * city", "real ~ z", cov_type = "HC3"),
  make_case("real ~ log(x) + z + city + z:city", "real ~ z", clusters = "cluster"),
  make_case("real ~ z + city + city:flag + city:x", "real ~ z"),
  make_case("binary ~ x + z * city + flag + dummy", "binary ~ x + z", binomial()),
  make_case("binary ~ x + I(x * x) + z * flag", "binary ~ z", binomial("probit")),
  make_case("binary ~ sqrt(x) + z + city", "binary ~ z", binomial("cloglog")),
  make_case("cbind(successes, trials - successes) ~ ns(x, df=3) + z + city", "cbind(successes, trials - successes) ~ z", binomial()),
  make_case("count ~ x * z + city + offset(log(exposure))", "count ~ z + offset(log(exposure))", poisson()),
  make_case("count ~ x + z + city", "count ~ z", quasipoisson(), dispersion = "pearson"),
  make_case("positive ~ x + z + flag", "positive ~ z", Gamma("log"), weights = "w"),
  make_case("positive ~ x + z + city", "positive ~ z", Gamma("inverse"))
)

fit_model <- function(formula, case) {
  arguments <- list(as.formula(formula), data = quote(d), weights = if (!is.null(case$options$weights)) quote(w))
  if (is.null(case$family)) do.call(lm, arguments)
  else do.call(glm, c(arguments, list(family = case$family, control = glm.control(1e-15, 200))))
}

describe_case <- function(case) {
  fit <- fit_model(case$formula, case)
  is_robust <- !is.null(case$options$cov_type) || !is.null(case$options$clusters)
  has_dispersion <- is.null(case$family) || !case$family$family %in% c("binomial", "poisson")
  covariance <- if (!is_robust) vcov(fit) else if (is.null(case$options$clusters)) sandwich::vcovHC(fit, "HC3")
                else sandwich::vcovCL(fit, ~cluster, type = "HC1")
  terms <- car:::Anova.default(fit, vcov. = covariance, test.statistic = "Chisq")
  weights <- if (is.null(weights(fit))) rep(1, n) else weights(fit)
  variables <- setdiff(all.vars(delete.response(terms(fit))), "exposure")
  effects <- marginaleffects::avg_slopes(fit, variables = variables, newdata = d, vcov = covariance, wts = weights,
                                         numderiv = "richardson", eps = 1e-5)
  is_level <- effects$term == "city"
  comparison <- anova(fit_model(case$nested, case), fit, test = if (has_dispersion) "F" else "Chisq")
  list(
    formula = case$formula, nested = case$nested,
    options = c(case$options, if (!is.null(case$family))
      list(family = tolower(sub("quasi", "", case$family$family)), link = case$family$link)),
    term_chi_squares = as.list(setNames(terms$Chisq, rownames(terms))),
    term_df = as.list(setNames(terms$Df, rownames(terms))),
    hypothesis_chi_square = car::linearHypothesis(fit, "2 * z = 0.1", vcov. = covariance, test = "Chisq")$Chisq[2],
    nested_p_value = if (!is_robust) comparison[2, ncol(comparison)],
    effects = setNames(Map(c, effects$estimate, effects$std.error),
                       ifelse(is_level, sprintf("city[T.%s]", sub(" - .*", "", effects$contrast)), effects$term)),
    influence = list(leverage = unname(hatvalues(fit)), studentized_residual = unname(rstudent(fit)),
                     cooks_distance = unname(cooks.distance(fit))),
    profile_interval = if (!is_robust) unname(suppressMessages(confint(fit, "z", level = 0.9))[1:2])
  )
}

firth <- logistf::logistf(binary ~ x + z + I(binary == 1 & x > 3.7), d,
                          control = logistf::logistf.control(gconv = 1e-10, xconv = 1e-10, maxit = 200),
                          plcontrol = logistf::logistpl.control(lconv = 1e-10, xconv = 1e-10))
reference <- list(
  data = as.list(d), cases = lapply(cases, describe_case),
  vif = list(linear = as.list(car::vif(lm(real ~ x + log(x) + z + dummy, d, weights = w))),
             poisson = as.list(car::vif(glm(count ~ x + log(x) + z + dummy, poisson, d, control = glm.control(1e-15))))),
  firth_intervals = unname(cbind(firth$ci.lower, firth$ci.upper))
)
jsonlite::write_json(reference, "post_estimation_reference.json", digits = I(11), auto_unbox = TRUE, null = "null")
