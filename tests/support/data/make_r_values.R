# Writes r_values.csv. Run in this directory: Rscript make_r_values.R (made with R 4.2).
set.seed(1)
n <- 60
d <- data.frame(x = runif(n, 0, 10), x2 = rnorm(n, 0, 3), w = rexp(n) + 0.1, at = runif(n, 0, 10))
d$y <- sin(d$x) + 0.1 * d$x2 + rnorm(n, 0, 0.3)
d$tied <- round(d$x / 4)
out <- d
direct <- function(formula, degree, weighted, ...) {
  d$w <- if (weighted) d$w else 1
  loess(formula, d, weights = w, span = 0.5, degree = degree, surface = "direct",
        statistics = "exact", ...)
}
for (degree in 0:2) for (weighted in c(FALSE, TRUE)) {
  name <- paste0(degree, if (weighted) "w" else "")
  model <- direct(y ~ x, degree, weighted)
  own <- predict(model, se = TRUE)
  new <- predict(model, data.frame(x = d$at), se = TRUE)
  out[paste0(c("fit", "se", "newfit", "newse", "sigma", "df"), name)] <-
    list(own$fit, own$se.fit, new$fit, new$se.fit, model$s, model$trace.hat)
  out[[paste0("surface", name)]] <- fitted(direct(y ~ x + x2, degree, weighted, normalize = FALSE))
  out[[paste0("scaled", name)]] <- fitted(direct(y ~ x + x2, degree, weighted))
}
out$lowess <- lowess(d$x, d$y, 0.3, 3, 0)$y[rank(d$x)]
out$lowess_tied <- lowess(d$tied, d$y, 0.1, 0, 0)$y[rank(d$tied, ties.method = "first")]
out$step <- lowess(1:n, rep(0:1, each = n / 2), 0.2, 3, 0)$y
write.csv(format(out, digits = 17), "r_values.csv", row.names = FALSE, quote = FALSE)
