"""A runtime's server on this machine, which takes and gives JSON."""

import json
from abc import ABC, abstractmethod
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from typing import Any, ClassVar

from qpipe.support.files import Json


class JsonServer(ABC):
    """A failure is a RuntimeError."""

    name: ClassVar[str]
    health: ClassVar[str]  # a route that answers once it is ready
    prefix: ClassVar[str] = ""  # of every route

    @abstractmethod
    def connect(self) -> HTTPConnection: ...

    def message_of(self, error: Any) -> Any:
        return error

    def ask(self, route: str, **fields: Any) -> Json:
        method, body = ("POST", json.dumps(fields)) if fields else ("GET", None)
        try:
            with closing(self.connect()) as connection:
                connection.request(method, self.prefix + route, body)
                answer = json.loads(connection.getresponse().read())
        except (OSError, HTTPException, ValueError) as error:
            raise RuntimeError(f"{self.name} gave no answer to {route}: {error}") from None
        if "error" in answer:
            raise RuntimeError(f"{self.name} refused {route}: {self.message_of(answer['error'])}")
        return answer

    def is_ready(self) -> bool:
        with suppress(RuntimeError):
            return bool(self.ask(self.health))
        return False
