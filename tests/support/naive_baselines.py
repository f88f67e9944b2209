"""As naive.py, for the methods that the five papers compare with."""

import itertools

import numpy as np
import torch
from support.naive import dot, mean
from torch.nn.functional import cross_entropy, one_hot
from torch.nn.utils import parameters_to_vector

from unskew.base.rng import stream


def feddyn(n, alpha):
    x, h = n.start, dict.fromkeys(n.data, 0)
    for number, sites in n.cohorts:
        deltas = []
        for site in sites:
            a = min(alpha * mean([n.size(s) for s in n.data]) / n.size(site), 1 / n.train.lr)
            deltas.append(n.local(x, site, number, lambda g, w, a=a, to=x + h[site]: g + a * (w - to))[0])
            h[site] = h[site] + deltas[-1]
        averaged = x - mean(deltas)
        x = averaged - mean(list(h.values()))
    return averaged


def fedcda(n, keep, group, smoothness, warmup):
    def cost(pairs):
        models = torch.stack([model for model, _ in pairs]).double()
        return mean([f for _, f in pairs]) + smoothness / 2 * (models - models.mean(0)).square().sum(1).mean()

    x, kept, picks = n.start, {}, {}
    for number, sites in n.cohorts:
        for site in sites:
            model, (inputs, y) = x - n.local(x, site, number)[0], n.data[site]
            picks[site] = model, cross_entropy(n.at(model)(inputs), y).item()
            kept[site] = [picks[site], *kept.get(site, [])][:keep]
        if number <= warmup:
            x = dot(n.shares(sites), [picks[site][0] for site in sites])
            continue
        picks = {site: pair for site, pair in picks.items() if site not in sites}
        for some in (sites[i : i + group] for i in range(0, len(sites), group)):
            trials = itertools.product(*(kept[site] for site in some))
            best = min((([*picks.values(), *t], t) for t in trials), key=lambda both: cost(both[0]))[1]
            picks |= dict(zip(some, best, strict=True))
        x = mean([model for model, _ in picks.values()])
    return x


def inco(n, bound):
    """For nets.resnet."""
    x = n.start
    for number, sites in n.cohorts:
        update = n.at(mean([n.local(x, site, number)[0] for site in sites])).requires_grad_(False)
        for first, later in (update[1], update[3]):
            anchors = first.conv2.weight.flatten(0, 1)
            for conv in (later.conv1, later.conv2):
                for g, g0 in zip(conv.weight.flatten(0, 1), anchors, strict=True):
                    w = min(5, (g * g0).sum().abs() / (g0.norm() ** 2 + 1e-7))
                    new = (g / (g.norm() + 1e-7) + w * g0 / (g0.norm() + 1e-7)) * (g.norm() + g0.norm()) / 2
                    g.copy_(new.clamp(-bound, bound))
        x = x - parameters_to_vector(update.parameters())
    return x


def balanced_draws(n, site, number):
    chances, rng = (
        1 / n.counts[site][n.data[site][1]].double().numpy(),
        stream(n.seed, "ranking", number, site),
    )
    draws = (rng.choice(len(chances), len(chances), p=chances / chances.sum()) for _ in range(n.train.epochs))
    return [torch.from_numpy(rows) for rows in draws]


def fedcm_variant(n, variant):
    def loss(site):
        def focal(logits, y):
            q = logits.softmax(1)[range(len(y)), y]
            return (-((1 - q) ** 2) * q.log()).mean()

        def balanced(logits, y):
            return cross_entropy(logits + (n.counts[site] / n.size(site) + 1e-9).log(), y)

        return {"focal": focal, "locally-balanced": balanced}.get(variant, cross_entropy)

    x, shared = n.start, 0
    for number, sites in n.cohorts:
        done = []
        for site in sites:
            rows = balanced_draws(n, site, number) if variant == "balanced-sampler" else None
            done.append(
                n.local(x, site, number, lambda g, w, m=shared: 0.1 * g + 0.9 * m, loss(site), None, rows)
            )
        x, shared = x - mean([d for d, _ in done]), mean([d / (n.train.lr * steps) for d, steps in done])
    return x


def _batches(n, site, number, epochs=None):
    (inputs, y), rng = n.data[site], stream(n.seed, "batches", number, site)
    for rows in epochs or [torch.arange(len(y))] * n.train.epochs:
        for batch in rows[rng.permutation(len(rows))].split(n.train.batch_size):
            yield inputs[batch], y[batch]


def _averaged(n, x, local):
    """FedAvg of plain SGD. `local` fills the model's gradients, and yields for each step."""
    for number, sites in n.cohorts:
        models = [n.at(x) for _ in sites]
        for model, site in zip(models, sites, strict=True):
            optimizer = torch.optim.SGD(model.parameters(), n.train.lr)
            for _ in local(model, site, number):
                optimizer.step()
                optimizer.zero_grad()
        x = dot(n.shares(sites), [parameters_to_vector(model.parameters()).detach() for model in models])
    return x


def balancefl(n, temperature, weight, smoothing):
    def local(model, site, number):
        teacher = n.at(parameters_to_vector(model.parameters()).detach()).requires_grad_(False)
        (inputs, labels), counts, rng = (
            n.data[site],
            n.counts[site],
            stream(n.seed, "inherited", number, site),
        )
        features = teacher[:-1](inputs).double()
        v = sum(counts[c] / len(labels) * features[labels == c].T.cov() for c in range(3) if counts[c] > 1)
        u, values, _ = torch.linalg.svd(v)
        root = (u * values.sqrt() @ u.T).float()
        for x, y in _batches(n, site, number, balanced_draws(n, site, number)):
            noisy = torch.tensor(rng.random(len(y))) < 1 - counts[y] / counts.max()
            noise = torch.tensor(rng.standard_normal((len(y), len(root)), dtype=np.float32)) @ root
            h, here = model[:-1](x), sorted(set(y.tolist()))
            z, shaken, away = model[-1](h), model[-1](h + noise * noisy[:, None]), list({0, 1, 2} - set(here))
            loss = cross_entropy(shaken[:, here], torch.tensor([here.index(c) for c in y]))
            if away:
                target = (teacher(x)[:, away] / temperature).softmax(1)
                loss = loss + weight * cross_entropy(z[:, away] / temperature, target)
            yield (
                loss - smoothing * torch.distributions.Categorical(logits=z[:, here]).entropy().sum()
            ).backward()

    return _averaged(n, n.start, local)


def fedgrab(n):
    memory = {site: [[0.0, 0.0, 0.0] for _ in range(3)] for site in n.data}

    def phi(u):
        return 10 / (1 + 9 * np.exp(-u / 2))

    def local(model, site, number):
        norms, rng = model[-1].weight.detach().norm(dim=1), stream(n.seed, "gradient-balancer", number, site)
        for x, y in _batches(n, site, number):
            z = model(x)
            s = (z.detach().sigmoid() - one_hot(y, 3)) / len(y)
            for c, (balance, total, last) in enumerate(memory[site]):
                e = -balance
                u = np.clip(10 * e + 0.01 * (total + e) + 0.1 * (e - last), -100, 100)
                if rng.random() >= norms[c] / norms.sum():
                    s[:, c] *= torch.where(y == c, phi(u), phi(-u))
                    balance -= s[:, c].sum().item()
                memory[site][c] = [balance, total + e, e]
            yield z.backward(s)

    return _averaged(n, n.start, local)


def fedtan(n):
    """For nets.normed, whose BatchNorm is layer 2, and plain SGD."""
    x = n.start
    for number, sites in n.cohorts:
        shares, models = n.shares(sites), [n.at(x) for _ in sites]
        batches = [_batches(n, site, number) for site in sites]
        firsts = [next(own) for own in batches]
        a = [model[:2](inputs) for model, (inputs, _) in zip(models, firsts, strict=True)]
        mu = dot(shares, [own.detach().mean(0) for own in a])
        s = (dot(shares, [(own.detach() - mu).square().mean(0) for own in a]) + 1e-5).sqrt()
        normal = [((own.detach() - mu) / s).requires_grad_() for own in a]
        for model, own, (_, y) in zip(models, normal, firsts, strict=True):
            cross_entropy(model[3:](own * model[2].weight + model[2].bias), y).backward()
        plain = dot(shares, [own.grad.sum(0) for own in normal])
        along = dot(shares, [(own.grad * own.detach()).sum(0) for own in normal])
        for model, own, ahat, rest in zip(models, a, normal, batches, strict=True):
            own.backward((ahat.grad - (plain + ahat.detach() * along) / len(own)) / s)
            (optimizer := torch.optim.SGD(model.parameters(), n.train.lr)).step()
            for inputs, y in rest:
                optimizer.zero_grad()
                cross_entropy(model(inputs), y).backward()
                optimizer.step()
        x = dot(shares, [parameters_to_vector(model.parameters()).detach() for model in models])
    return x
