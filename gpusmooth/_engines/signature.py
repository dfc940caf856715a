"""The parameters of a launchable kernel, which are read from its annotations."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, get_args


class KernelParameter(NamedTuple):
    name: str
    dtype: str
    role: str  # "in" or "out" for a C-contiguous 2-D array, "strided" for any, or "scalar"


def get_kernel_parameters(
    kernel: Callable[..., None], index_dtype: str, value_dtype: str
) -> list[KernelParameter]:
    """Return the parameters of `kernel`, with `index_dtype` for int and `value_dtype` for float."""
    scalar_dtypes = {int: index_dtype, float: value_dtype, bool: "bool"}
    parameters = []
    for name, annotation in kernel.__annotations__.items():
        if annotation in scalar_dtypes:
            parameters.append(KernelParameter(name, scalar_dtypes[annotation], "scalar"))
        elif name != "return":
            _, dtype, role = get_args(annotation)
            dtype = dtype.replace("value_dtype", value_dtype)
            parameters.append(KernelParameter(name, dtype, role))
    return parameters


def make_argument_orderer(
    parameters: Sequence[KernelParameter],
) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
    """Return a function that puts keyword arguments in the order of two or more `parameters`."""
    names = {parameter.name for parameter in parameters}
    get_values = operator.itemgetter(*(parameter.name for parameter in parameters))

    def order_arguments(arguments: Mapping[str, Any]) -> tuple[Any, ...]:
        if arguments.keys() != names:
            raise TypeError(
                f"Kernel arguments {sorted(names - arguments.keys())} are missing and "
                f"{sorted(arguments.keys() - names)} are unknown. Pass exactly {sorted(names)}."
            )
        return get_values(arguments)

    return order_arguments
