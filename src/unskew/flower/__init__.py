"""unskew in a Flower app of your own: a strategy, a mod, and a helper for the app's training loop."""

from unskew.flower.mod import unskew_mod
from unskew.flower.prepared import prepare
from unskew.flower.strategy import FedAdam, FedAvg, FedAvgM, FedYogi, MethodStrategy

__all__ = ["FedAdam", "FedAvg", "FedAvgM", "FedYogi", "MethodStrategy", "prepare", "unskew_mod"]
