"""Fill the missing values of all 219 series of the World Bank's fertility panel in one call."""

import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import fertility

import gpusmooth

years = np.arange(1960, 2012)
frame = fertility.load_pandas().data.set_index("Country Name")
panel = frame[years.astype(str)].T.set_axis(years)

fit = gpusmooth.fit(panel, neighbors=12, it=0, extrapolate=False)
filled, (lower, upper) = fit.predict(years), fit.interval(years)

countries = ["Serbia", "Seychelles", "Bermuda", "Dominica", "Luxembourg", "Singapore"]
figure, axes = plt.subplots(2, 3, figsize=(10, 4.8), layout="constrained")
for ax, country in zip(axes.flat, countries, strict=True):
    missing = panel[country].isna()
    ax.fill_between(years, lower[country], upper[country], alpha=0.25, linewidth=0)
    ax.plot(filled[country], label="fit, 95% band")
    ax.plot(panel[country], ".", color="0.3", markersize=4, label="observed")
    ax.plot(filled[country][missing], "o", color="C1", markersize=3, label="filled")
    ax.set_title(country)
axes[0, 0].legend()
figure.supylabel("births per woman (World Bank)")
plt.show()
