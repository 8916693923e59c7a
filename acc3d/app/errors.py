"""Errors that the API reports with an HTTP status code, and with the request field that caused them."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from acc3d.errors import Acc3DError


class RequestError(Acc3DError):
    def __init__(
        self, message: str, field: str | None = None, status_code: int = HTTPStatus.UNPROCESSABLE_ENTITY
    ) -> None:
        super().__init__(message)
        self.field, self.status_code = field, status_code


@contextmanager
def attribute_errors(field: str) -> Iterator[None]:
    """Raise an `Acc3DError` from the block as a `RequestError` about `field`, unless it already names a field."""
    try:
        yield
    except RequestError as error:
        error.field = error.field or field
        raise
    except Acc3DError as error:
        raise RequestError(str(error), field) from error
