"""`prepare`, and the loader and criterion that it gives an app's training loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from unskew.flower.handler import CURRENT, Criterion, Enough, Handler, Kept, misuse

Loader = TypeVar("Loader", bound=DataLoader[Any])
Stepper = TypeVar("Stepper", bound=Optimizer)


def prepare(
    net: nn.Module, trainloader: Loader, criterion: Criterion, optimizer: Stepper
) -> tuple[Loader, Criterion, Stepper]:
    """Put a training loop under the round's method. Call it once, and go on with what it returns.

    The loader then gives the batches that the method asks for, the criterion is the method's loss, and
    `optimizer.step()` takes the method's step, with its corrections. Under any other strategy, and outside
    Flower, the three come back as they are.
    """
    if (handler := CURRENT.get()) is None:
        return trainloader, criterion, optimizer
    kinds = {
        "net": (net, nn.Module),
        "loader": (trainloader, DataLoader),
        "optimizer": (optimizer, Optimizer),
    }
    for name, (given, kind) in kinds.items():
        if not isinstance(given, kind):
            raise misuse(
                f"its prepare(net, trainloader, criterion, optimizer) got a {type(given).__name__} for its"
                f" {name}, which must be a torch {kind.__name__}"
            )
    handler.keep(Kept(net, trainloader, criterion, optimizer))
    hooks = _Hooks(handler, criterion)
    handler.undo.enter_context(net.register_forward_pre_hook(hooks.inputs, with_kwargs=True))
    handler.undo.enter_context(optimizer.register_step_pre_hook(hooks.step))
    return cast(Loader, _Batches(handler, trainloader)), hooks.criterion, optimizer


class _Batches:
    """The first pass over it has all of the round's batches, whatever its epochs.

    A later pass has them again, for the app's metrics, and its steps are dropped.
    """

    def __init__(self, handler: Handler, loader: DataLoader[Any]) -> None:
        self._handler, self._loader, self._given = handler, loader, list[Callable[[], list[Any]]]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        """Of the round's batches, once that is known."""
        return len(self._given) if self._given and self._handler.is_done else len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        handler, collate = self._handler, self._loader.collate_fn
        if handler.is_done:
            if not (self._given and handler.is_heard()):
                raise Enough
            yield from (collate(read()) for read in self._given)
        elif handler.turn and not handler.turn.is_scored:  # an earlier pass has only looked at it
            yield collate(handler.turn.read())
        while turn := handler.next_turn():
            self._given.append(turn.read)
            yield collate(turn.read())


class _Hooks:
    def __init__(self, handler: Handler, own: Criterion) -> None:
        self._handler, self._own = handler, own

    def inputs(self, net: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        if (turn := self._handler.turn) and not turn.is_scored:
            turn.on_inputs([*arguments, *named.values()])

    def criterion(self, outputs: Any, targets: Any) -> Tensor:
        if (turn := self._handler.turn) is None or turn.is_scored:
            return self._own(outputs, targets)
        if not (isinstance(outputs, Tensor) and outputs.shape[:1] == (turn.rows,)):
            raise misuse(
                "its criterion must get the net's outputs first, as a tensor with a row for each item"
            )
        turn.is_scored = True
        return turn.on_outputs(outputs, targets)

    def step(self, optimizer: Optimizer, *_: object) -> None:
        """With no gradients left, the optimizer's own step does nothing."""
        if (turn := self._handler.turn) and turn.is_scored and not turn.is_stepped:
            turn.is_stepped = True
            turn.on_step()
        optimizer.zero_grad(set_to_none=True)
