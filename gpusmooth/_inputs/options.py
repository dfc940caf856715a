"""The validated options of a call."""

import numbers
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from .._engines.formulas.local_fit import KERNEL_EXPONENTS, PassSpec

SpanKind = Literal["frac", "neighbors", "bandwidth"]
Kernel = Literal["tricube", "epanechnikov", "biweight", "gaussian"]
Device = Literal["cuda", "auto"]
EngineName = Literal["auto", "matrix", "compiled"]
NoiseKind = Literal["auto", "independent"]
Side = Literal["both", "left"]
Family = Literal["gaussian", "poisson", "binomial"]
Distance = float | np.timedelta64  # along x

NOISE_KINDS, SIDES, FAMILIES = map(get_args, (NoiseKind, Side, Family))
DEVICES, ENGINES = (None, *get_args(Device)), get_args(EngineName)

DEFAULT_ITERATION_COUNT = 3


def check_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name}={value!r} is not known. Use {' or '.join(map(repr, choices))}.")


def check_integer(name: str, value: object, minimum: int, maximum: int | None = None) -> None:
    if type(value) is int and minimum <= value <= (value if maximum is None else maximum):
        return
    range_text = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    message = f"{name}={value!r} is not valid. Pass an integer {range_text}."
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(message)
    if int(value) < minimum or (maximum is not None and int(value) > maximum):
        raise ValueError(message)


def check_flag(name: str, value: object) -> None:
    """Raise TypeError unless `value` is a Python or NumPy boolean, or an integer."""
    if type(value).__name__ != "bool" and not isinstance(value, numbers.Integral):
        raise TypeError(f"{name}={value!r} is not valid. Pass True or False.")


@dataclass(frozen=True)
class ModelOptions:
    """The options that define the estimate. `span_kind` says how to read `BatchArrays.span`."""

    span_kind: SpanKind = "frac"
    it: int = 0
    degree: int = 1
    kernel: Kernel = "tricube"
    extrapolate: bool = True
    has_adaptive_iterations: bool = False  # whether a series may get fewer or more than `it`
    noise: NoiseKind = "auto"
    side: Side = "both"
    family: Family = "gaussian"
    quantile: float | None = None
    period: Distance | None = None
    max_gap: Distance | None = None
    interpolates_gaps: bool = False  # whether long gaps in x get a line in place of the local fit
    is_reference: bool = False  # whether this is the low-bias fit behind another fit's bands

    @classmethod
    def from_arguments(
        cls,
        span_kind: SpanKind,
        it: int | None,
        degree: int,
        kernel: Kernel,
        extrapolate: bool = True,
        noise: NoiseKind = "auto",
        side: Side = "both",
        family: Family = "gaussian",
        quantile: float | None = None,
    ) -> "ModelOptions":
        """Return the options for a public function's arguments, where `it=None` is adaptive."""
        is_adaptive, it = it is None, DEFAULT_ITERATION_COUNT if it is None else it
        options = extrapolate, is_adaptive, noise, side, family, quantile
        interpolates_gaps = is_adaptive or family != "gaussian" or quantile is not None
        return cls(span_kind, it, degree, kernel, *options, interpolates_gaps=interpolates_gaps)

    def __post_init__(self) -> None:
        check_integer("it", self.it, 0)
        check_integer("degree", self.degree, 0, 2)
        check_choice("kernel", self.kernel, KERNEL_EXPONENTS)
        check_choice("noise", self.noise, NOISE_KINDS)
        check_flag("extrapolate", self.extrapolate)
        check_choice("side", self.side, SIDES)
        check_choice("family", self.family, FAMILIES)
        if self.side == "left" and self.period is not None:
            raise ValueError(
                f"period={self.period} cannot be combined with side='left', because a periodic x "
                "has no past or future. Leave one of the two out."
            )

    @property
    def pass_spec(self) -> PassSpec:
        return PassSpec(self.kernel, int(self.degree), is_causal=self.side == "left")


@dataclass(frozen=True)
class SurfaceModelOptions(ModelOptions):
    """The options of `lowess_nd` and `fit_nd`, whose points are unordered even in one dimension."""

    normalize: bool = True

    @classmethod
    def from_model(cls, model: ModelOptions, normalize: bool) -> "SurfaceModelOptions":
        return cls(**vars(model), normalize=normalize)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag("normalize", self.normalize)


@dataclass(frozen=True)
class ExecutionOptions:
    """The options that choose how the estimate is computed. They affect only its rounding error."""

    device: Device | None = None
    engine: EngineName = "auto"
    workers: int | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        check_choice("device", self.device, DEVICES)
        check_choice("engine", self.engine, ENGINES)
        check_flag("progress", self.progress)
        if self.workers is not None:
            check_integer("workers", self.workers, 1)
