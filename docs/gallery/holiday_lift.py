"""Estimate the sales lift of a holiday weekend for each store of a long table."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import gpusmooth

# Simulated: 30 stores that opened on different days, with busy Saturdays and some rows absent.
rng = np.random.default_rng(1)
days = pd.date_range("2024-01-01", "2024-07-31")
weekday_factor = np.array([8, 8, 9, 10, 12, 16, 7]) / 10
table = pd.MultiIndex.from_product([range(30), days], names=["store", "day"]).to_frame(index=False)
store, day_index = table["store"], (table["day"] - days[0]).dt.days
table["holiday"] = table["day"].between("2024-05-24", "2024-05-27")
true_baseline = (
    rng.uniform(150, 400, 30)[store]
    * (1 + day_index / 700)
    * weekday_factor[table["day"].dt.day_of_week]
)
true_lift = rng.uniform(0, 0.5, 30)
table["sales"] = rng.poisson(true_baseline * (1 + true_lift[store] * table["holiday"]))
table = table[(day_index >= rng.integers(0, 70, 30)[store]) & (rng.random(len(table)) > 0.02)]

sales = gpusmooth.grouped(table, "sales", by="store")
effect = gpusmooth.event_effect(sales, x="day", during="holiday", season="7D")
lower, upper = effect.interval()
table = table.assign(baseline=effect.baseline, total=effect.total, lower=lower, upper=upper)
holiday = table[table["holiday"]].groupby("store")
lift = holiday[["total", "lower", "upper"]].first().div(holiday["baseline"].sum(), axis=0)

figure, (left, right) = plt.subplots(
    1, 2, figsize=(10, 4), width_ratios=[3, 2], layout="constrained"
)
example_store = table.query("store == 1 and '2024-04-25' < day < '2024-06-25'").set_index("day")
left.plot(example_store["baseline"], label="baseline")
left.plot(example_store["sales"], ".", color="0.3", label="sales")
left.plot(example_store["sales"][example_store["holiday"]], "o", color="C1", label="holiday")
left.set(title="store 1 (simulated)", xticks=example_store.index[::14])
left.legend()
errors = [lift["total"] - lift["lower"], lift["upper"] - lift["total"]]
right.axline((0, 0), slope=1, color="0.7")
right.errorbar(true_lift, lift["total"], errors, fmt=".", color="C1")
right.set(title="all stores", xlabel="true lift", ylabel="estimated lift, with its 95% interval")
plt.show()
