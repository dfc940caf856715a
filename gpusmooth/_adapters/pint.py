"""The adapter for Pint's quantities."""

from typing import Any

import numpy as np
import pint

from .._inputs.objects import find_first_item
from .base import Adapter
from .quantities import Quantity, QuantityAdapter


class PintQuantityAdapter(QuantityAdapter):
    @staticmethod
    def as_quantity(value: Any) -> Quantity:
        if isinstance(value, pint.Quantity):
            return value
        template: Quantity = find_first_item(value)
        rows = [PintQuantityAdapter.as_quantity(row).m_as(template.units) for row in value]
        return type(template)(np.array(rows), template.units)

    @staticmethod
    def make_quantity(values: object, unit: object, template: Quantity) -> Quantity:
        return type(template)(values, unit)

    @staticmethod
    def get_unit(quantity: Quantity) -> object:
        return quantity.units

    @staticmethod
    def get_magnitude(quantity: Quantity) -> Any:
        return quantity.magnitude


def get_adapter_class(value: object) -> type[Adapter]:
    return PintQuantityAdapter if isinstance(value, pint.Quantity) else Adapter
