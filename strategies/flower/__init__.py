"""The server's step as a strategy for stock Flower apps."""

from unskew.strategies.flower.strategy import FedAdam, FedAvg, FedAvgM, FedYogi, MethodStrategy
from unskew.strategies.flower.weights import to_record, to_state_dict

__all__ = ["FedAdam", "FedAvg", "FedAvgM", "FedYogi", "MethodStrategy", "to_record", "to_state_dict"]
