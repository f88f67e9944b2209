"""Import paths of release 0.1 whose modules have moved, so that programs written against it keep working."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# (old package, new package): modules. `a>b` was renamed from a to b.
_MOVES = {
    ("", ".base"): "files folders lazy rng settings store text wording",
    ("", ".models"): "flat",
    (".data", ".census"): "census>stages layout",
    (".data", ".data.tables"): "cells header review roles table table_files>files tidying",
    (".data", ".data.tables.formats"): "delimited",
    (".data", ".job.init"): "starter",
    (".models", ".trained"): "weights>warm_start",
    (".trained", ".tasks"): "scores>classification",
    (".simulation", ".job"): "spec>simulation",
    (".simulation", ".strategies.robust"): "attacks",
    (".strategies", ".strategies.parts"): "corrections curricula loops objectives optimizers weightings",
    (".strategies", ".strategies.robust"): "defence kernels preaggregators rules stack vetting",
    (".strategies", ".strategies.flower"): "named>weights",
    (".server", ".server.transport"): "grid grpc_grid local_grid runtime_grid",
    (".client", ".client.transport"): "audit connection",
}
HOMES = {
    f"unskew{old}.{name.partition('>')[0]}": f"unskew{new}.{name.rpartition('>')[2]}"
    for (old, new), names in _MOVES.items()
    for name in names.split()
}


class Moved(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in HOMES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(HOMES[module.__name__])
