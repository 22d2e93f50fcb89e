# Writes formula_reference.json: Rscript make_formula_reference.R
library(splines)
x <- c(0, 0, 0, 1, 2, 2, 2, 2, 2, 2, 3, 4.5, 5, 7, 9.25, 13)
new <- c(-4, 0, 1.5, 2, 8, 13, 20)
evaluate <- function(basis) unname(predict(basis, new)[, , drop = FALSE])
trials <- data.frame(dose = c(0, 0, 1, 1, 2, 2, 2), s = c(2, 3, 7, 0, 11, 14, 5), f = c(18, 18, 15, 0, 9, 9, 2),
                     e = c(1, 2, 1.5, 3, 2, 4, 1))
describe <- function(fit) list(params = unname(coef(fit)), std_errors = unname(sqrt(diag(vcov(fit)))), aic = AIC(fit),
                               mean = unname(predict(fit, trials, type = "response")),
                               pearson = unname(residuals(fit, "pearson")))
control <- glm.control(1e-14)
reference <- list(
  x = x, new = new, trials = as.list(trials),
  bases = list(
    "ns(x)" = evaluate(ns(x)),
    "ns(x, df=3)" = evaluate(ns(x, df = 3)),
    "ns(x, 5)" = evaluate(ns(x, 5)),
    "ns(x, df=8)" = evaluate(suppressWarnings(ns(x, df = 8))),
    "ns(x, df=4, intercept=True)" = evaluate(ns(x, df = 4, intercept = TRUE)),
    "ns(x, knots=[6, 3], lower_bound=1, upper_bound=10)" = evaluate(ns(x, knots = c(6, 3), Boundary.knots = c(1, 10))),
    "ns(x, df=3, lower_bound=1, upper_bound=10)" = evaluate(ns(x, df = 3, Boundary.knots = c(1, 10)))
  ),
  binomial = describe(glm(cbind(s, f) ~ factor(dose) + offset(e / 10), binomial, trials, control = control)),
  poisson = describe(glm(s ~ dose + offset(log(e)) + offset(dose / 4), poisson, trials, control = control))
)
jsonlite::write_json(reference, "formula_reference.json", digits = NA, auto_unbox = TRUE)
