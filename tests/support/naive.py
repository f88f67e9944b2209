"""Each method as its paper writes it, in plain PyTorch. Only the seeded shuffles are shared with unskew."""

import copy
import math

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from unskew.base.rng import stream


class Naive:
    """Repeats a finished run: its start, its data, and the sites that its metrics name for each round."""

    def __init__(self, ran):
        self.model, self.data, self.train, self.seed = ran.fresh_model(), ran.site_data(), ran.job.train, 0
        self.cohorts = [(line["round"], line["sites"]) for line in ran.metrics]
        self.start = parameters_to_vector(self.model.parameters()).detach()
        self.counts = {site: torch.bincount(y, minlength=3).float() for site, (_, y) in self.data.items()}
        self.prior = sum(self.counts.values()) / sum(map(self.size, self.data))

    def size(self, site):
        return len(self.data[site][1])

    def shares(self, sites):
        return [self.size(site) / sum(map(self.size, sites)) for site in sites]

    def at(self, x):
        model = copy.deepcopy(self.model)
        vector_to_parameters(x.clone(), model.parameters())
        return model

    def gradient(self, x, inputs, y, loss=cross_entropy):
        model = self.at(x)
        gradient = parameters_to_vector(torch.autograd.grad(loss(model(inputs), y), list(model.parameters())))
        gradient = gradient + self.train.weight_decay * x
        return gradient * min(1, self.train.clip / gradient.norm()) if self.train.clip else gradient

    def local(self, x, site, number, direction=lambda g, w: g, loss=cross_entropy, lr=None, subsets=None):
        """The site's delta, and its number of steps."""
        (inputs, y), rng = self.data[site], stream(self.seed, "batches", number, site)
        w, velocity, steps = x, 0, 0
        for rows in subsets or [torch.arange(len(y))] * self.train.epochs:
            for batch in rows[rng.permutation(len(rows))].split(self.train.batch_size):
                step = direction(self.gradient(w, inputs[batch], y[batch], loss), w)
                velocity = self.train.momentum * velocity + step
                w, steps = w - (lr or self.train.lr) * velocity, steps + 1
        return x - w, steps

    def mean_delta(self, x, sites, number, **options):
        """Each option is a function of the site."""
        deltas = [self.local(x, s, number, **{k: f(s) for k, f in options.items()})[0] for s in sites]
        return dot(self.shares(sites), deltas)


def dot(weights, vectors):
    return sum(weight * vector for weight, vector in zip(weights, vectors, strict=True))


def mean(vectors):
    return sum(vectors) / len(vectors)


def fedavg(n, **options):
    x = n.start
    for number, sites in n.cohorts:
        x = x - n.mean_delta(x, sites, number, **options)
    return x


def fedprox(n, mu):
    x = n.start
    for number, sites in n.cohorts:
        x = x - n.mean_delta(x, sites, number, direction=lambda _, x=x: lambda g, w: g + mu * (w - x))
    return x


def fedlc(n, tau):
    margin = {site: tau * torch.where(c > 0, c, 1e-8) ** -0.25 for site, c in n.counts.items()}
    return fedavg(n, loss=lambda site: lambda logits, y: cross_entropy(logits - margin[site], y))


def fedrs(n, factor):
    scale = {site: torch.where(counts > 0, 1, factor) for site, counts in n.counts.items()}
    return fedavg(n, loss=lambda site: lambda logits, y: cross_entropy(logits * scale[site], y))


def fedavgm(n, beta, nesterov):
    x = n.start.clone()
    optimizer = torch.optim.SGD([x], lr=1, momentum=beta, nesterov=nesterov)
    for number, sites in n.cohorts:
        x.grad = n.mean_delta(x, sites, number)
        optimizer.step()
    return x


def fedadam(n, lr, beta1, beta2, tau, yogi=False):
    x, m, v = n.start, 0, tau**2
    for number, sites in n.cohorts:
        d = n.mean_delta(x, sites, number)
        m = beta1 * m + (1 - beta1) * d
        v = v - (1 - beta2) * d**2 * (v - d**2).sign() if yogi else beta2 * v + (1 - beta2) * d**2
        x = x - lr * m / (v.sqrt() + tau)
    return x


def fedyogi(n, **settings):
    return fedadam(n, **settings, yogi=True)


def fedexp(n, eps):
    x = last = n.start
    for number, sites in n.cohorts:
        deltas = [n.local(x, site, number)[0] for site in sites]
        rate = max(1, mean([d.norm() ** 2 for d in deltas]) / (2 * (mean(deltas).norm() ** 2 + eps)))
        x, last = x - rate * mean(deltas), x
    return (x + last) / 2


def fednova(n):
    x, r = n.start, n.train.momentum
    for number, sites in n.cohorts:
        deltas, steps = zip(*(n.local(x, site, number) for site in sites), strict=True)
        efforts = [sum(sum(r**j for j in range(i + 1)) for i in range(count)) for count in steps]
        normalised = [d / t for d, t in zip(deltas, efforts, strict=True)]
        x = x - dot(n.shares(sites), efforts) * dot(n.shares(sites), normalised)
    return x


def scaffold(n):
    x, c, own = n.start, 0, dict.fromkeys(n.data, 0)
    for number, sites in n.cohorts:
        deltas, change = [], 0
        for site in sites:
            d, steps = n.local(x, site, number, lambda g, w, shift=c - own[site]: g + shift)
            new = own[site] - c + d / (n.train.lr * steps)
            deltas, change, own[site] = [*deltas, d], change + new - own[site], new
        x, c = x - mean(deltas), c + change / len(n.data)
    return x


def fedcm(n, alpha):
    x, shared = n.start, 0
    for number, sites in n.cohorts:
        done = [n.local(x, s, number, lambda g, w, m=shared: alpha * g + (1 - alpha) * m) for s in sites]
        x, shared = x - mean([d for d, _ in done]), mean([d / (n.train.lr * steps) for d, steps in done])
    return x


def fedwcm(n, score, sizes):
    gaps, imbalance = 1 / 3 - n.prior, float((1 / 3 - n.prior).abs().sum())
    gaps = gaps.abs() if score == "abs" else gaps.clamp(min=0)
    scores = {site: float(f"{gaps @ counts / counts.sum():.3g}") for site, counts in n.counts.items()}
    usual = math.ceil(mean([n.size(site) for site in n.data]) / n.train.batch_size)
    x, shared, alpha = n.start, 0, 0.1
    for number, sites in n.cohorts:
        weights = [math.exp(scores[s] * 3 * imbalance) * (n.size(s) if sizes else 1) for s in sites]
        weights, deltas, gradients = [weight / sum(weights) for weight in weights], [], []
        for site in sites:
            lr = n.train.lr * (usual / math.ceil(n.size(site) / n.train.batch_size) if sizes else 1)
            d, steps = n.local(x, site, number, lambda g, w, a=alpha, m=shared: a * g + (1 - a) * m, lr=lr)
            deltas, gradients = [*deltas, d], [*gradients, d / (lr * steps)]
        x, shared = x - dot(weights, deltas), dot(weights, gradients)
        rho = mean([scores[site] for site in sites]) / mean(list(scores.values()))
        alpha = min(1, 0.1 + 0.9 * (1 - math.exp(-imbalance)) * rho)
    return x


def fedbss(n, warmup):
    def subsets(x, site):
        (inputs, y), epochs = n.data[site], n.train.epochs
        p = n.at(x)(inputs).softmax(1)
        order = sorted(range(len(y)), key=lambda i: -p[i, y[i]])
        easy = 1 + max(range(len(y)), key=lambda k: p[order[k]].min() - p[order[k]].max())
        shares = [(1 - math.cos(math.pi * e / epochs)) / 2 for e in range(1, epochs + 1)]
        return [torch.tensor(sorted(order[: easy + int(r * (len(y) - easy) + 1e-9)])) for r in shares]

    x = n.start
    for number, sites in n.cohorts:
        options = {"subsets": lambda site, x=x: subsets(x, site)} if number > warmup else {}
        x = x - n.mean_delta(x, sites, number, **options)
    return x


def wola(n, beta, target=None, combine=lambda rows: rows.mean(0)):
    """With batches as large as the sites. With no target it is heavy-ball."""
    x, momenta = n.start, dict.fromkeys(n.data, 0)
    for _, sites in n.cohorts:
        for site in sites:
            w = torch.ones(3) if target is None else target / (n.counts[site] / n.size(site) + 0.001)

            def loss(logits, y, w=w):
                return (w[y] * cross_entropy(logits, y, reduction="none")).mean()

            momenta[site] = beta * momenta[site] + (1 - beta) * n.gradient(x, *n.data[site], loss)
        x = x - n.train.lr * combine(torch.stack([momenta[site] for site in sites]))
    return x


def pooled(n, beta):
    """With a batch as large as the data."""
    inputs, y = (torch.cat(parts) for parts in zip(*n.data.values(), strict=True))
    x = n.start.clone()
    optimizer = torch.optim.SGD([x], lr=n.train.lr, momentum=beta)
    for _ in n.cohorts:
        x.grad = n.gradient(x, inputs, y)
        optimizer.step()
    return x
