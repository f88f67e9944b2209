"""quickstart.py with any of unskew's methods. `flwr run` takes this folder; or `python app.py stratify`."""

import sys
import tomllib
from functools import cache
from pathlib import Path

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from unskew import LocalGrid
from unskew.flower import MethodStrategy, prepare, unskew_mod

client_app = ClientApp(mods=[unskew_mod])
server_app = ServerApp()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.fc3 = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 10)

    def forward(self, x):
        return self.fc3(self.fc2(self.fc1(x).relu()).relu())


@cache
def digits():
    """Every fifth image is for testing."""
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 8 - 1, dtype=torch.float32), torch.tensor(y), torch.arange(len(y)) % 5 == 0


def load_data(partition_id=0, num_partitions=1, batch_size=32):
    """With ten partitions, each has one class."""
    x, y, is_test = digits()
    own = y % num_partitions == partition_id
    train, test = (TensorDataset(x[rows], y[rows]) for rows in (own & ~is_test, own & is_test))
    return DataLoader(train, batch_size, shuffle=True), DataLoader(test, 256)


def train_fn(net, trainloader, epochs, lr):
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(net.parameters(), lr=lr, momentum=0.9)
    trainloader, criterion, optimizer = prepare(net, trainloader, criterion, optimizer)
    net.train()
    running_loss = 0.0
    for _ in range(epochs):
        for images, labels in trainloader:
            optimizer.zero_grad()
            loss = criterion(net(images), labels)
            loss.backward()
            optimizer.step()
            running_loss += loss.item()
    return running_loss / (epochs * len(trainloader))


def accuracy(net, testloader):
    net.eval()
    with torch.no_grad():
        hits = sum((net(images).argmax(1) == labels).sum().item() for images, labels in testloader)
    return hits / len(testloader.dataset)


def net_from(arrays: ArrayRecord) -> Net:
    net = Net()
    net.load_state_dict(arrays.to_torch_state_dict())
    return net


@client_app.train()
def train(msg: Message, context: Context) -> Message:
    net, node = net_from(msg.content["arrays"]), context.node_config
    trainloader, _ = load_data(node["partition-id"], node["num-partitions"])
    loss = train_fn(net, trainloader, context.run_config["local-epochs"], msg.content["config"]["lr"])
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(trainloader.dataset)})
    return Message(RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics}), reply_to=msg)


@client_app.evaluate()
def evaluate(msg: Message, context: Context) -> Message:
    net, node = net_from(msg.content["arrays"]), context.node_config
    _, testloader = load_data(node["partition-id"], node["num-partitions"])
    metrics = MetricRecord({"eval_acc": accuracy(net, testloader), "num-examples": len(testloader.dataset)})
    return Message(RecordDict({"metrics": metrics}), reply_to=msg)


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    torch.manual_seed(0)
    strategy = MethodStrategy(
        config["method"], kit=config["kit"], fraction_evaluate=config["fraction-evaluate"]
    )
    result = strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(Net().state_dict()),
        train_config=ConfigRecord({"lr": config["lr"]}),
        num_rounds=config["num-server-rounds"],
    )
    print(f"{accuracy(net_from(result.arrays), load_data()[1]):.4f}")


if __name__ == "__main__":
    project = tomllib.loads(Path(sys.argv[0]).with_name("pyproject.toml").read_text("utf-8"))
    config = project["tool"]["flwr"]["app"]["config"] | ({"method": sys.argv[1]} if sys.argv[1:] else {})
    grid = LocalGrid({f"node-{partition}": client_app for partition in range(10)}, config)
    server_app(grid, Context(1, 1, {}, RecordDict(), config))
