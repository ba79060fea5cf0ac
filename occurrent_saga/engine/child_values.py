"""The values that pass between a parent and its child, whose classes only one may declare."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from msgspec import Raw, json
from returns.result import Failure, Result, Success

from ..codec import Serializer, UnknownFields
from ..model.inputs import ChildEnded
from ..model.saga import Saga
from ..model.storage import Codec, stored_name
from ..model.text import to_json


class ChildValues:
    """Writes a child's start and its result, in terms of that child's saga if it is known here.

    A record also names the place of its class, where any process that has loaded it can find it.
    """

    def __init__(self, sagas: Iterable[Saga], codec: Codec) -> None:
        self._sagas = list(sagas)
        self._codec = codec
        self._serializer = cache(self._serializer_for)
        self.codec = Codec().convert(ChildEnded, dump=self._dump, load=self._load)
        """For the serializer of any saga that may be a parent."""

    def _serializer_for(self, child: str) -> Serializer:
        versions = sorted((it for it in self._sagas if it.name == child), key=lambda it: it.version)
        if not versions:
            return Serializer([object], self._codec)
        saga = versions[-1]
        return Serializer([object, *saga.stored_types], self._codec | saga.codec)

    def write(self, child: str, value: object, unknown: UnknownFields | None = None) -> Any:
        """As JSON data."""
        serializer = self._serializer(child)
        text = serializer.write(value, learn=True, copy=False)[0]
        data = json.decode(serializer.restored(value, unknown) if unknown else text)
        if serializer.knows(cls := type(value)) and isinstance(data, dict) and "$value" not in data:
            data["$class"] = f"{cls.__module__}:{cls.__qualname__}"
        return data

    def read(self, child: str, data: Any, unknown: UnknownFields | None = None) -> Any:
        return self._serializer(child).read(data, unknown)

    def read_result(
        self, ending: dict[str, Any], unknown: UnknownFields | None = None
    ) -> Result[Any, Any]:
        if "success" in ending:
            return Success(self.read(ending["saga"], ending["success"], unknown))
        return Failure(self.read(ending["saga"], ending["failure"], unknown))

    def ending(self, ended: ChildEnded, unknown: UnknownFields | None = None) -> Raw:
        """As the parent's serializer would write it."""
        return Raw(
            to_json({"$type": stored_name(ChildEnded), "$value": self._dump(ended, unknown)})
        )

    def _dump(self, ended: ChildEnded, unknown: UnknownFields | None = None) -> dict[str, Any]:
        result = ended.result
        if isinstance(result, Success):
            outcome = {"success": self.write(ended.saga, result.unwrap(), unknown)}
        else:
            outcome = {"failure": self.write(ended.saga, result.failure(), unknown)}
        return {"saga": ended.saga, "saga_id": ended.saga_id, **outcome}

    def _load(self, data: dict[str, Any]) -> ChildEnded:
        return ChildEnded(data["saga"], data["saga_id"], self.read_result(data))
