from typing import Any

from torch import Tensor

from ._devices import Place

VERSION: str

class State:
    def backward(
        self, place: Place, saved: tuple[Tensor, ...], given: tuple[Tensor | None, ...]
    ) -> list[Tensor | None]: ...

def forward(
    place: Place, name: str, tensors: tuple[Tensor | None, ...], options: dict[str, Any], needs: int
) -> tuple[list[Tensor], State | None, list[Tensor]]: ...
def synchronize(place: Place) -> None: ...
def configure(sites: list[str], torch_library: str) -> None: ...
