"""An ordinary Flower app in which one node of five lies. Only the strategy comes from unskew.

`flwr run` takes this folder. `python digits_app.py` needs no Flower runtime, and also tries Flower's FedAvg.
"""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg, Strategy
from sklearn.datasets import load_digits

from unskew import LocalGrid
from unskew.flower import MethodStrategy

NODES, LIAR, TEST_ROWS = 5, 0, 300

client_app = ClientApp()
server_app = ServerApp()


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)


def model_from(arrays: ArrayRecord) -> torch.nn.Module:
    model = torch.nn.Linear(64, 10)
    model.load_state_dict(arrays.to_torch_state_dict())
    return model


def train(message: Message, partition: int) -> Message:
    x, y = (values[TEST_ROWS + partition :: NODES] for values in digits())
    model = model_from(message.content["arrays"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, labels in zip(x.split(16), y.split(16), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    weights = {
        name: -10 * value if partition == LIAR else value for name, value in model.state_dict().items()
    }
    content = {"arrays": ArrayRecord(weights), "metrics": MetricRecord({"num-examples": len(y)})}
    return Message(RecordDict(content), reply_to=message)


@client_app.train()
def train_partition(message: Message, context: Context) -> Message:
    return train(message, int(context.node_config["partition-id"]))


def robust_strategy() -> Strategy:
    return MethodStrategy("fedavgm", rule="median", tolerate=1, min_train_nodes=NODES, fraction_evaluate=0)


def accuracy_after(rounds: int, strategy: Strategy, grid: Grid) -> float:
    start = ArrayRecord({"weight": torch.zeros(10, 64), "bias": torch.zeros(10)})
    result = strategy.start(grid, start, num_rounds=rounds)
    x, y = (values[:TEST_ROWS] for values in digits())
    return (model_from(result.arrays)(x).argmax(1) == y).float().mean().item()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    print(f"accuracy {accuracy_after(int(context.run_config['rounds']), robust_strategy(), grid):.1%}")


if __name__ == "__main__":
    apps = {f"node-{partition}": ClientApp() for partition in range(NODES)}
    for partition, app in enumerate(apps.values()):
        app.train()(lambda message, context, partition=partition: train(message, partition))
    for name, strategy in (("Flower's FedAvg", FedAvg(fraction_evaluate=0)), ("unskew", robust_strategy())):
        print(f"{name}: accuracy {accuracy_after(10, strategy, LocalGrid(apps)):.1%}")
