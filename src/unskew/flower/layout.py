"""What a node tells the server of its net, which the server knows only as named arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from unskew.base.text import listed
from unskew.errors import BadMessage
from unskew.models.flat import FlatModel
from unskew.protos.payload import Body

MODEL = "flower:app"  # a job's name for the app's net, which nothing imports

Role = Literal["trains", "moves", "fixed"]
LossKind = Literal["cross-entropy", "mean", "other"]  # "mean" is any other mean of the rows' own losses


class ArrayLayout(Body):
    """Nothing in it comes from the rows."""

    roles: dict[str, Role]  # in the order of the state_dict, which the model's two vectors follow
    tied: dict[str, str]  # each name to the first that the same tensor has
    norms: list[str]  # the BatchNorm layers that train
    classes: Annotated[int, Field(ge=0, le=100_000)]  # the outputs' width; 0 unless the targets are classes
    loss: LossKind

    @classmethod
    def of(cls, model: FlatModel, classes: int, loss: LossKind) -> Self:
        state, first = model.whole.state_dict(keep_vars=True), dict[int, str]()
        roles: dict[int, Role] = {id(param): "trains" for param in model.trainable}
        roles |= {id(buffer): "moves" for buffer in model.buffers}
        return cls(
            roles={name: roles.get(id(tensor), "fixed") for name, tensor in state.items()},
            tied={name: own for name, t in state.items() if (own := first.setdefault(id(t), name)) != name},
            norms=[name for name, layer in model.whole.named_modules() if layer in model.norms],
            classes=classes,
            loss=loss,
        )

    def skeleton(self, weights: Mapping[str, Tensor]) -> nn.Module:
        """A module that cannot be called, and has these weights where the app's net has them."""
        if odd := sorted(self.roles.keys() ^ weights.keys()):
            raise BadMessage(f"its net and the initial arrays differ in {listed(odd, 3)}")
        root, made = nn.Module(), dict[str, Tensor]()
        for name, role in self.roles.items():
            (path, _, leaf), value = name.rpartition("."), weights[name].clone()
            own = nn.Buffer(value) if role == "moves" else nn.Parameter(value, role == "trains")
            made[name] = made.get(self.tied.get(name, name), own)
            setattr(self._layer(root, path), leaf, made[name])
        for path in self.norms:
            self._layer(root, path)
        return root

    def _layer(self, root: nn.Module, path: str) -> nn.Module:
        if not path:
            return root
        above, _, name = path.rpartition(".")
        if not hasattr(parent := self._layer(root, above), name):
            is_norm = path in self.norms
            parent.add_module(
                name, _BatchNorm(0, affine=False, track_running_stats=False) if is_norm else nn.Module()
            )
        return parent.get_submodule(name)
