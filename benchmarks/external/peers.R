# Peers that run in R. Each function loads its library and converts its data, untimed, and returns `call`,
# which is timed, and `read_answer`, which extracts the answer from the result of `call`.

prepare_glm_nb <- function(X, y) {
  library(MASS)
  list(call = function() glm.nb(y ~ X), read_answer = function(fit) c(coef(fit), fit$theta))
}

prepare_fixest_glm <- function(X, y, family) {
  library(fixest)
  setFixest_nthreads(0) # all cores; the default is half of them
  design <- cbind(1, X)
  colnames(design) <- c("(Intercept)", paste0("x", seq_len(ncol(X))))
  list(
    call = function() feglm.fit(y, design, family = family, notes = FALSE, only.coef = TRUE),
    read_answer = identity
  )
}

# The answer is the held-out deviance or, without folds, the fraction of the null deviance.
prepare_glmnet_path <- function(X, y, family, strengths, folds) {
  library(glmnet)
  if (is.null(folds)) {
    return(list(
      call = function() glmnet(X, y, family = family, lambda = strengths),
      read_answer = function(fit) 1 - fit$dev.ratio
    ))
  }
  list(
    call = function() cv.glmnet(X, y, family = family, lambda = strengths, foldid = folds + 1),
    read_answer = function(fit) fit$cvm
  )
}

prepare_glmnet_fit <- function(X, y, family, strength) {
  library(glmnet)
  list(
    call = function() glmnet(X, y, family = family, lambda = strength, standardize = FALSE),
    read_answer = function(fit) as.numeric(coef(fit))
  )
}

prepare_fixest_errors <- function(formula, table, vcov) {
  library(fixest)
  setFixest_nthreads(0)
  formula <- as.formula(formula)
  vcov <- as.formula(vcov)
  list(call = function() se(feols(formula, table, vcov = vcov, notes = FALSE)), read_answer = as.vector)
}

prepare_fixest_effects <- function(formula, table, cluster, family) {
  library(fixest)
  setFixest_nthreads(0)
  estimator <- if (family == "poisson") fepois else feols
  formula <- as.formula(formula)
  list(call = function() se(estimator(formula, table, cluster = cluster, notes = FALSE)), read_answer = identity)
}
