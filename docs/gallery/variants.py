"""Fit a noisy sine with three LOWESS variants and a polynomial of degree 31."""

import matplotlib.pyplot as plt
import numpy as np

import gpusmooth

rng = np.random.default_rng(1)
x = np.linspace(0, 2 * np.pi, 200)
y = np.sin(x) + rng.normal(0, 0.2, 200)
y[[47, 50, 52, 140, 143]] += [-3, -2.5, -3, 3, 3]

curves = {
    "robust LOWESS": gpusmooth.lowess(y, x=x, frac=0.2),
    "LOWESS with it=0": gpusmooth.lowess(y, x=x, frac=0.2, it=0),
    "bell kernel": gpusmooth.lowess(y, x=x, kernel="gaussian", bandwidth=0.2, it=0),
    "polynomial of degree 31": gpusmooth.polyfit(y, x=x, degree=31).fitted,
}

figure, axes = plt.subplots(2, 2, figsize=(9, 5.5), sharex=True, sharey=True, layout="constrained")
for ax, (name, curve) in zip(axes.flat, curves.items(), strict=True):
    ax.plot(x, y, ".", color="0.6", markersize=3)
    ax.plot(x, np.sin(x), "k--", linewidth=0.8, label="signal")
    ax.plot(x, curve, label="fit")
    ax.set_title(f"{name}: RMS error {np.sqrt(np.mean((curve - np.sin(x)) ** 2)):.2f}")
axes[0, 0].legend()
plt.show()
