"""Single values: a filter's parameters on the way out, and a facet's values on the way back."""

import json
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

import numpy as np

from ._definitions import EPOCH
from ._errors import InvalidArgument
from .v1 import lockstep_pb2 as pb


def micros(moment: datetime) -> int:
    """A time without a zone is taken as UTC."""
    return ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - EPOCH) // timedelta(microseconds=1)


def parameters(params: Mapping[str, Any] | None) -> dict[str, pb.Value]:
    return {name: message(name, value) for name, value in (params or {}).items()}


def message(name: str, value: Any) -> pb.Value:
    match value:
        case None:
            return pb.Value()
        case np.datetime64():
            return message(name, value.astype("datetime64[us]").item())
        case np.generic():
            return message(name, value.item())
        case bool():
            return pb.Value(bool_value=value)
        case int() if -(2**63) <= value < 2**63:
            return pb.Value(int_value=value)
        case int():
            return pb.Value(json_value=str(value))
        case float():
            return pb.Value(float_value=value)
        case str():
            return pb.Value(string_value=value)
        case bytes():
            return pb.Value(binary_value=value)
        case datetime():
            return pb.Value(timestamp_value=micros(value))
        case date():
            return message(name, datetime.combine(value, time()))
        case list() | tuple() | set() | frozenset() | range() | np.ndarray():
            return pb.Value(list_value=pb.ValueList(values=[message(name, element) for element in value]))
    raise InvalidArgument(f"parameter ${name}: cannot bind {value!r:.60}")


def plain(value: pb.Value) -> Any:
    match value.WhichOneof("kind"):
        case None:
            return None
        case "timestamp_value":
            return EPOCH + timedelta(microseconds=value.timestamp_value)
        case "list_value":
            return [plain(element) for element in value.list_value.values]
        case "json_value":
            return json.loads(value.json_value)
        case kind:
            return getattr(value, kind)
