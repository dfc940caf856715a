"""Detect anomalies that the daily and weekly cycles of hourly sensors would mask."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import gpusmooth

# Simulated: 12 weeks of 40 power meters, with faults of three hours and a logger that was down.
rng = np.random.default_rng(0)
time = pd.date_range("2024-03-04", periods=12 * 168, freq="h", tz="UTC")
activity = np.exp(-(((time.hour - 13) / 4.5) ** 2)) * np.where(time.day_of_week < 5, 1, 0.3)
load = 20 + np.outer(activity, rng.uniform(20, 40, 40)) + rng.normal(0, 1, (len(time), 40))
load += rng.normal(0, 0.04, load.shape).cumsum(axis=0)
faults = pd.DataFrame(rng.random(load.shape) < 0.002, time).rolling(3, min_periods=1).max()
meters = (load + 9 * faults).add_prefix("meter ").drop(time[1000:1030])

components = gpusmooth.stl(meters, period=("1D", "7D"), seasonal="periodic", robust=True)
score = components.resid / (1.48 * components.resid.abs().median())  # in noise standard deviations
anomalous = score.abs() > 5

figure, (top, bottom) = plt.subplots(2, figsize=(10, 4.8), sharex=True, layout="constrained")
date_range = slice("2024-04-08", "2024-04-28")
name = anomalous[date_range].sum().idxmax()
for ax, values in [(top, meters[name][date_range]), (bottom, score[name][date_range])]:
    ax.plot(values.asfreq("h"), color="0.4", linewidth=0.8)
    ax.plot(values[anomalous[name][date_range]], "o", color="C3", markersize=4, label="anomalous")
top.set(title=f"{name} (simulated)", ylabel="kW")
bottom.set(ylabel="residual, in standard deviations")
bottom.legend()
plt.show()
