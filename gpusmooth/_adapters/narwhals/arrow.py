"""Adapters for Arrow objects. Narwhals reads only chunked arrays and tables."""

import pyarrow as pa

from ..base import Adapter, unwrap_values
from ..x_encoding import XEncoding
from .frame import NarwhalsAdapter
from .values import Frame, Series, as_narwhals


class ArrowAdapter(NarwhalsAdapter):
    @staticmethod
    def to_narwhals(name: str, value: object) -> "Series | Frame":
        if isinstance(value, pa.Array):
            value = pa.chunked_array([value])
        return as_narwhals(name, pa.table(value) if isinstance(value, pa.RecordBatch) else value)


class ArrowScalarAdapter(Adapter):
    """Reads a scalar, such as the result of `pyarrow.compute.max`."""

    @classmethod
    def get_values(cls, name: str, value: object) -> object:
        return unwrap_values(name, pa.array([value]))[0]

    @classmethod
    def get_x_encoding(cls, value: object) -> XEncoding:
        return ArrowAdapter.get_x_encoding(pa.array([value]))


def get_adapter_class(value: object) -> type[Adapter]:
    return ArrowScalarAdapter if isinstance(value, pa.Scalar) else ArrowAdapter
