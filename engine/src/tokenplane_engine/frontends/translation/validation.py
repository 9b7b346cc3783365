"""Helps to check the bodies of translated APIs, so that an error names the field that the client wrote."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidatorFunctionWrapHandler, WrapValidator, model_validator
from pydantic_core import PydanticCustomError, ValidationError

from tokenplane_engine.frontends.openai.errors import ApiError, missing_error

_Value = TypeVar("_Value")


class Part(BaseModel):
    """Models a part of a body. It ignores unknown fields, since clients send replies back with fields of their own."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Treat a null as a field left out."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


def _name_the_kind(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError as error:
        words = {"given": f"{value!r:.60}", "expected": error.errors()[0]["ctx"]["expected"]}
        raise PydanticCustomError("unsupported", "{given} is not supported: use {expected}", words) from None


Kind = Annotated[_Value, WrapValidator(_name_the_kind)]
"""A `Literal` whose error names the value that was refused."""
Items = Annotated[list[_Value], Field(fail_fast=True)]
"""A list that stops at its first bad item. An error for each would take far more memory than the body."""


def required(value: _Value | None, place: str) -> _Value:
    """Return `value`, or refuse the request if it is missing. `place` is its path in the body."""
    if value is None:
        raise missing_error(place)
    return value


def unsupported(place: str, reason: str) -> ApiError:
    """Return the error that refuses the field at `place`."""
    return ApiError(400, f"{place} is not supported: {reason}", place, "unsupported_value")


@contextmanager
def renaming_errors(names: Mapping[str, str]) -> Iterator[None]:
    """Reword the errors about a chat request. `names` maps chat's fields to those that they were made from."""
    try:
        yield
    except ApiError as error:
        if error.field not in names:
            raise
        name = names[error.field]
        # An index into the chat's list would point at the wrong item of the client's.
        message = error.message.replace(error.param or "", name, 1)
        raise ApiError(error.status, message, name, error.code) from error
