"""Estimate the baseline under four consecutive outliers, with few and many days around them."""

import matplotlib.pyplot as plt
import numpy as np

import gpusmooth

rng = np.random.default_rng(0)
figure, axes = plt.subplots(1, 2, figsize=(9, 3.5), sharey=True, layout="constrained")
for ax, days_per_side in zip(axes, (5, 30), strict=True):
    day = np.arange(-days_per_side, days_per_side + 4)
    during = (day >= 0) & (day < 4)
    sales = (100 + 0.4 * day + rng.normal(0, 2, len(day))) * np.where(during, 1.5, 1)
    effect = gpusmooth.event_effect(sales, x=day, during=during)

    ax.plot(day, sales, ".", color="0.4")
    ax.plot(day, gpusmooth.lowess(sales, x=day), linewidth=3, label="robust LOWESS")
    ax.plot(day, effect.baseline, "--", label="event_effect's baseline")
    ax.set_title(f"{days_per_side} days on each side: ratio {np.nanmean(effect.ratio):.2f}")
    ax.set_xlabel("day")
axes[1].legend()
plt.show()
