"""Compare a bootstrap band, computed as one batch, with the analytic band."""

import matplotlib.pyplot as plt
import numpy as np

import gpusmooth

rng = np.random.default_rng(0)
x = rng.uniform(0, 10, 300)
y = np.sin(x) + rng.normal(0, 0.05 + 0.08 * x)  # the noise grows along x
grid = np.linspace(0, 10, 200)

resample_indices = rng.integers(0, len(x), (2000, len(x)))
curves = gpusmooth.lowess(y[resample_indices], x=x[resample_indices], frac=0.2, it=0, at=grid)
fit = gpusmooth.fit(y, x=x, frac=0.2, it=0)

figure, ax = plt.subplots(figsize=(9, 4), layout="constrained")
ax.plot(x, y, ".", color="0.6", markersize=3)
ax.fill_between(grid, *np.quantile(curves, [0.025, 0.975], axis=0), alpha=0.3, label="bootstrap")
ax.plot(grid, fit.predict(grid), label="fit")
ax.plot(grid, np.transpose(fit.interval(grid)), "k--", linewidth=0.7, label=["analytic", None])
ax.legend(title="95% bands")
plt.show()
