"""Fill cloud-masked values in a vegetation index cube from each pixel's trend and season."""

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

import gpusmooth

# Simulated: 23 composites a year for 8 years, with a third lost to cloud and some dimmed by haze.
rng = np.random.default_rng(0)
starts = np.arange("2016", "2024", dtype="M8[Y]").astype("M8[D]")
time = (starts[:, None] + 16 * np.arange(23)).ravel()
year = xr.DataArray(np.arange(184) / 23, {"time": time})
north, east = (xr.DataArray(np.linspace(0, 1, 30), dims=name) for name in ("y", "x"))
summer = np.exp(3 * np.cos(2 * np.pi * (year - 0.42 - 0.2 * north)) - 3)
true_ndvi = 0.2 + 0.01 * year + summer * (0.35 + 0.2 * np.sin(5 * east + 2 * north))
haze = np.where(rng.random(true_ndvi.shape) < 0.04, 0.4, 1)
ndvi = (haze * true_ndvi + rng.normal(0, 0.02, true_ndvi.shape)).where(
    rng.random(true_ndvi.shape) > 1 / 3
)
ndvi.loc["2020-04":"2020-08", 5:20, 5:25] = np.nan  # an entire growing season

# The composites restart each January, so their dates are irregular: x=False uses the row index.
components = gpusmooth.stl(ndvi, period=23, x=False, seasonal="periodic", robust=True)
filled = components.trend + components.seasonal

figure, axes = plt.subplot_mosaic("ABCD;EEEE", figsize=(10, 5.4), layout="constrained")
day, pixel = "2020-06-25", {"y": 12, "x": 8}
cubes = {"observed": ndvi, "filled": filled, "true": true_ndvi, "trend alone": components.trend}
for key, (name, cube) in zip("ABCD", cubes.items(), strict=True):
    axes[key].imshow(cube.sel(time=day), cmap="viridis", vmin=0.2, vmax=0.8)
    axes[key].plot(pixel["x"], pixel["y"], "+", color="C3")
    axes[key].set(title=f"{name}, {day}", xticks=[], yticks=[])
axes["E"].plot(time, ndvi[pixel], ".", color="0.3", markersize=4, label="observed")
axes["E"].plot(time, filled[pixel], color="C2", label="filled")
axes["E"].plot(time, components.trend[pixel], color="C0", label="trend")
axes["E"].set(ylabel="NDVI at the cross (simulated)", ylim=(0, 0.95))
axes["E"].legend(ncols=3, loc="upper left")
plt.show()
