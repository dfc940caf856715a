# Writes r_surfaces.csv. Run in this directory: Rscript make_r_surfaces.R (made with R 4.2).
set.seed(2)
n <- 50
d <- data.frame(a = runif(n, 0, 10), b = rnorm(n, 0, 3), c = rexp(n), w = rexp(n) + 0.1)
d$y <- sin(d$a) + 0.1 * d$b * d$c + rnorm(n, 0, 0.3)
at <- data.frame(a = runif(n, 0, 10), b = rnorm(n, 0, 3), c = rexp(n))
out <- cbind(d, at_a = at$a, at_b = at$b, at_c = at$c)
one <- function(name, formula, degree, span, weighted, normalize = TRUE) {
  d$w <- if (weighted) d$w else 1
  model <- loess(formula, d, weights = w, span = span, degree = degree, normalize = normalize,
                 surface = "direct", statistics = "exact")
  own <- predict(model, se = TRUE)
  new <- predict(model, at, se = TRUE)
  unit <- function(i) {
    d$y <- as.numeric(seq_len(n) == i)
    fitted(loess(formula, d, weights = w, span = span, degree = degree, normalize = normalize,
                 surface = "direct"))[i]
  }
  found <- list(own$fit, own$se.fit, new$fit, new$se.fit, model$s, model$trace.hat,
                qt(0.975, new$df), sapply(seq_len(n), unit))
  names(found) <- paste0(c("fit", "se", "newfit", "newse", "sigma", "df", "t", "hat"), "_", name)
  as.data.frame(found)
}
out <- cbind(out, one("mean", y ~ a + b, 0, 0.3, FALSE), one("plane", y ~ a + b, 1, 0.5, TRUE),
             one("raw", y ~ a + b, 2, 0.6, FALSE, FALSE), one("three", y ~ a + b + c, 2, 0.8, TRUE),
             one("wide", y ~ a + b, 1, 1.7, FALSE), one("wider", y ~ a + b + c, 2, 3, TRUE))
write.csv(format(out, digits = 17), "r_surfaces.csv", row.names = FALSE, quote = FALSE)
