"""What the manual promises of a table and its optimizer, in plain torch."""

import torch
import torch.nn.functional as F

NO_AGE = -1
LR, EPS, DECAY, BETAS = 0.3, 1e-2, 0.1, (0.9, 0.999)
L1 = 0.05


class Promised:
    """The records of one plain `weight`, and the steps and evictions that they lead to."""

    def __init__(self, weight, rule, admit_after):
        self.weight, self.rule, self.admit_after = weight, rule, admit_after
        self.initial = weight.detach().clone()
        self.held = torch.zeros(len(weight), dtype=torch.bool)
        self.in_gradient = self.held.clone()
        self.padding = self.held.clone()
        self.seed = 0  # stands for that of the initial values
        self.forget_optimizer()

    def forget_optimizer(self):
        self.step, rows = 0, len(self.weight)
        self.first, self.second = torch.zeros(2, *self.weight.shape, dtype=self.weight.dtype)
        self.age, self.seed_of_ages = torch.full((rows,), NO_AGE), None
        self.count, self.counted_in = torch.zeros(2, rows, dtype=torch.long)

    def drop_old_ages(self):
        if self.seed_of_ages != self.seed:
            self.age[:], self.seed_of_ages = NO_AGE, self.seed

    def date(self):
        self.age[self.age == NO_AGE] = self.step
        self.age[~self.held] = NO_AGE

    @torch.no_grad()
    def take_step(self):
        if self.weight.grad is None:
            return
        self.drop_old_ages()
        self.date()
        self.step += 1
        new = self.in_gradient & ~self.held
        self.count[new] += 1
        self.counted_in[new] = self.step
        admitted = new & (self.count >= self.admit_after)
        self.count[admitted] = 0
        self.held |= admitted
        moving = self.in_gradient & self.held
        self.age[moving] = self.step
        self.weight[moving] = self._moved(self.weight[moving], self.weight.grad[moving], moving)

    def _moved(self, rows, gradient, at):
        if self.rule == "LazyAdam":
            self.first[at] = self.first[at].lerp(gradient, 1 - BETAS[0])
            self.second[at] = self.second[at].lerp(gradient**2, 1 - BETAS[1])
            rate = LR * (1 - BETAS[1] ** self.step) ** 0.5 / (1 - BETAS[0] ** self.step)
            return rows * (1 - LR * DECAY) - rate * self.first[at] / (self.second[at].sqrt() + EPS)
        if self.rule == "FTRL":  # with beta = 1 and l2 = DECAY
            z, n = self.first[at], self.second[at]
            z = torch.where((n == 0) & (z == 0), -rows * (1 / LR + DECAY) - L1 * rows.sign(), z)
            z += gradient - ((n + gradient**2).sqrt() - n.sqrt()) / LR * rows
            self.first[at], self.second[at] = z, n + gradient**2
            return -F.softshrink(z, L1) / ((1 + self.second[at].sqrt()) / LR + DECAY)
        gradient = gradient + DECAY * rows
        if self.rule == "SGD":
            return rows - LR * gradient
        squares = gradient**2
        self.first[at] += squares.mean(1, True) if self.rule == "RowWiseAdagrad" else squares
        return rows - LR * gradient / (self.first[at].sqrt() + EPS)

    @torch.no_grad()
    def _remove(self, chosen):
        zeroed, removed = chosen & self.held & self.padding, chosen & self.held & ~self.padding
        self.weight[zeroed], self.weight[removed] = 0, self.initial[removed]
        self.held &= ~removed
        self.first[chosen] = self.second[chosen] = self.count[chosen] = 0
        self.age[chosen] = NO_AGE
        return int(removed.sum())

    def evict_ids(self, ids):
        self.drop_old_ages()
        return self._remove(torch.isin(torch.arange(len(self.held)), torch.tensor(ids).long()))

    def _before_eviction(self):
        self.drop_old_ages()
        self.date()
        self.first[~self.held] = self.second[~self.held] = 0

    def evict_idle(self, idle):
        self._before_eviction()
        self.count[self.step - self.counted_in >= idle] = 0
        return self._remove(self.held & ~self.padding & (self.step - self.age >= idle))

    def keep(self, count):
        self._before_eviction()
        rows = self.held & ~self.padding
        staying = _most_recent(rows, self.age, count)
        if count and (rows & ~staying).any():
            self.count[self.counted_in < self.age[staying].min()] = 0
        removed = self._remove(rows & ~staying)
        self.count[~_most_recent(self.count > 0, self.counted_in, 4 * count)] = 0
        return removed


def _most_recent(among, steps, count):
    ranked = sorted(among.nonzero()[:, 0].tolist(), key=lambda id: (-steps[id], id))
    return torch.isin(torch.arange(len(among)), torch.tensor(ranked[:count]).long())
