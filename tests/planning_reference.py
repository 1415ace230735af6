"""The planning agents' model and values, worked out slowly from the formulas, over every state."""

import collections
import itertools

import numpy as np

from sbq_torch.agents.planning.kernel.trees import LAST_REWARD, ONWARD_REWARD, STATE


class SlowKernel:
    """Reads a fitted kernel with plain loops and a dictionary."""

    def __init__(self, kernel, sizes):
        self.kernel, self.sizes = kernel, sizes
        self.cells = {int(key) % 2**64: node for key, node in kernel.cells if node}

    def leaf(self, target, context):
        at = target.root
        while (node := self.kernel.nodes[at]).child:
            at = node.child if node.low <= context[node.plus] - context[node.minus] <= node.high else node.child + 1
        parts = self.kernel.keys[target.first_key : target.stop_key].tolist()
        key = int(at) + sum(factor * int(context[plus] - context[minus]) for plus, minus, factor in parts)
        return self.kernel.nodes[self.cells.get(key % 2**64, at) if parts else at]

    def reward(self, context):
        target = self.kernel.targets[LAST_REWARD if context[-1] else ONWARD_REWARD]
        total = self.leaf(target, context).value
        for term in self.kernel.terms[target.first_term : target.stop_term]:
            value = context[term.plus] - context[term.minus]
            total += term.weight * (value if term.linear else value == term.level)
        return total

    def draws(self, target, context):
        leaf = self.leaf(target, context)
        for outcome in self.kernel.outcomes[leaf.first : leaf.stop]:
            drawn = list(context)
            for part in range(target.width):
                about = self.kernel.places[target.place + part]
                level = drawn[about.reference] + drawn[about.inflow] + self.kernel.changes[outcome.first_change + part]
                drawn[target.place + part] = (
                    level % about.levels if about.wraps else np.clip(level, 0, about.levels - 1)
                )
            yield drawn, outcome.chance

    def context(self, state, action, next_state, ended):
        context = [0, action, 0, *state, *next_state, int(ended)]
        context[2] = context[self.kernel.picks[action]]
        return context

    def outcomes(self, state, action):
        """(chance, reward, next state or None)"""
        going, over = [(self.context(state, action, state, False), 1.0)], []
        for target in self.kernel.targets[:ONWARD_REWARD]:
            drawn = [(after, chance * more) for before, chance in going for after, more in self.draws(target, before)]
            going, over = [pair for pair in drawn if not pair[0][-1]], over + [pair for pair in drawn if pair[0][-1]]
        first = STATE + len(self.sizes)
        return [(chance, self.reward(c), None if c[-1] else tuple(c[first:-1])) for c, chance in going + over]


def reference_values(log, sizes, actions, gamma, kernel=None, beta=0.0, reward_beta=0.0):
    """[states, actions], for a log that has tried every pair. Without a kernel, the model is the counts."""
    states = {state: row for row, state in enumerate(itertools.product(*map(range, sizes)))}
    tries = collections.defaultdict(list)
    for state, action, reward, next_state, ended in zip(*log, strict=True):
        tries[tuple(state), action].append((reward, tuple(next_state), ended))
    rewards, moves = np.zeros((len(states), actions)), np.zeros((len(states), actions, len(states)))
    for (state, row), action in itertools.product(states.items(), range(actions)):
        own, surplus = [], 0.0
        for reward, next_state, ended in tries[state, action]:
            expected = kernel.reward(kernel.context(state, action, next_state, ended)) if kernel else 0.0
            own.append((1.0, expected, None if ended else next_state))
            surplus += reward - expected
        pooled = kernel.outcomes(state, action) if kernel else []
        weight = beta * (1 - (1 - sum(chance**2 for chance, _, _ in pooled)) / (1 + beta))
        weighted = own + [(weight * chance, *rest) for chance, *rest in pooled]
        total = sum(share for share, _, _ in weighted)
        rewards[row, action] = sum(share * reward for share, reward, _ in weighted) / total
        rewards[row, action] += surplus / (len(own) + reward_beta)
        for share, _, next_state in weighted:
            if next_state is not None:
                moves[row, action, states[next_state]] += share / total
    q = rewards
    for _ in range(500):
        q = rewards + gamma * moves @ q.max(axis=1)
    return q
