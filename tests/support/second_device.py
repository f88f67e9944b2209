"""A stand-in for a GPU. Its tensors say that they are on `meta`, and compute on the CPU.

As CUDA does, it refuses an operation that mixes devices, and NumPy. It counts copies to and from it, reads
of a single value included. It knows nothing of speed, of memory, or of kernels that a real GPU lacks.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from unskew.client.training.sync_batchnorm import SyncBatchNorm

NAME = "meta"
aten = torch.ops.aten
_MOVES = {aten._to_copy.default, aten.copy_.default}
_INDEXING = {
    aten.index.Tensor,
    aten.index_put.default,
    aten.index_put_.default,
    aten._index_put_impl_.default,
}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}


class MixedDevices(RuntimeError):
    pass


class Far(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        far = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **layout, dtype=inner.dtype, device=NAME)
        far.inner = inner
        return far

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return LEDGER.run(func, args, kwargs or {})

    def __repr__(self):
        return f"Far({self.inner!r})"

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.inner.data_ptr()


class Ledger:
    def __init__(self):
        self.copies = self.operations = 0
        self.mixed = []  # kept too, since a site's error does not end a run

    def run(self, func, args, kwargs):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        was_far, target = any(isinstance(t, Far) for t in tensors), kwargs.get("device")
        is_far = was_far if target is None else torch.device(target).type == NAME
        if not (was_far or is_far):
            return func(*args, **kwargs)
        self.operations += not func.is_view
        if func is aten.copy_.default:
            is_far = isinstance(args[0], Far)
            self.copies += is_far != isinstance(args[1], Far)
        elif func is aten._to_copy.default:
            self.copies += was_far != is_far
        elif was_far:
            self._check(func, args, tensors)
        near_args, near_kwargs = tree_map_only(Far, lambda far: far.inner, (args, kwargs))
        result = func(*near_args, **near_kwargs | ({} if target is None else {"device": "cpu"}))
        if not is_far:
            return result
        return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, Far, result))

    def _check(self, func, args, tensors):
        """CUDA takes a single number from the CPU, and indices, which it copies."""
        near = [t for t in tensors if not isinstance(t, Far) and (t.ndim or t.is_meta)]
        if func in _INDEXING and isinstance(args[0], Far):
            indices = {id(index) for index in args[1]}
            self.copies += sum(id(t) in indices for t in near)
            near = [t for t in near if id(t) not in indices]
        self.copies += func in (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default)
        if near or (
            func._schema.name.endswith("_") and isinstance(args[0], torch.Tensor) and not args[0].is_meta
        ):
            self.mixed.append(str(func))
            raise MixedDevices(f"{func} has tensors on the CPU and on the second device")


LEDGER = Ledger()


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return LEDGER.run(func, args, kwargs or {})


class _Literals(TorchFunctionMode):
    """torch makes a tensor of Python's numbers without asking the dispatcher, and on `meta` drops them."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in _FROM_DATA and str(kwargs.get("device")) == NAME:
            return func(*args, **kwargs | {"device": None}).to(NAME)
        if args and isinstance(args[0], Far):
            if func is torch.Tensor.new_tensor:
                return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(NAME)
            if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
                key = args[1] if isinstance(args[1], tuple) else (args[1],)
                key = tuple(torch.tensor(k, dtype=torch.long) if isinstance(k, list) else k for k in key)
                args = (args[0], key, *(torch.as_tensor(value, dtype=args[0].dtype) for value in args[2:]))
        return func(*args, **kwargs)


@contextmanager
def _modes():
    with _Literals(), _Factories():
        yield


@contextmanager
def second_device():
    """Yields the counts. Within it, `NAME` is a device; leaving fails if devices were mixed."""
    LEDGER.__init__()
    swapping = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)  # so that `Module.to` keeps weights tied
    try:
        with _modes(), mock.patch.object(SyncBatchNorm, "_run", _modes()(SyncBatchNorm._run)):
            yield LEDGER
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swapping)
    assert not LEDGER.mixed
