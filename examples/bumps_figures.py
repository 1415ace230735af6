"""Redraw both figures of the Q-measure-learning illustration from a real run.

python examples/bumps_figures.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import sbq_envs
from sbq_envs.bumps import optimal_q
from sbq_torch import QMeasure, Trainer

SIGMA, X = 0.05, np.linspace(0, 1, 401)


def trainer_for(env, sigma):
    return Trainer(
        QMeasure(env.observation_space, env.action_space, gamma=env.gamma, bandwidth=sigma, step_sizes="paper", seed=0),
        env,
    )


def curve(agent):
    return agent(X[:, None])[:, 0].numpy()


def convergence(env):
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    mass, values = figure.subplots(1, 2)
    trainer = trainer_for(env, SIGMA)
    for steps in (100, 1000, 10_000, 1_000_000):
        measures = trainer.train(steps - trainer.steps).agent.measures()
        order = measures.states[:, 0].argsort()
        mass.step(measures.states[order, 0], measures.nu[order].cumsum(0), where="mid", label=f"n = {steps:,}")
        values.plot(X, curve(trainer.agent))
    mass.plot(X, env.limit_mass(X, SIGMA), "k--", label="limit")
    values.plot(X, env.smoothed_q(X, SIGMA), "k--")
    mass.set(xlabel="x", xlim=(0, 1), title=r"Cumulative mass of $\nu_n$")
    values.set(xlabel="x", title=r"$q_n$ approaching $q_\sigma$")
    mass.legend()
    assert np.abs(curve(trainer.agent) - env.smoothed_q(X, SIGMA)).max() < 0.01
    return figure


def smoothing(env):
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    values, errors = figure.subplots(1, 2)
    sigmas = (0.01, 0.02, 0.05, 0.1, 0.2)
    learned = np.array([curve(trainer_for(env, sigma).train(300_000).agent) for sigma in sigmas])
    values.plot(X, optimal_q(X), "k", label="$Q^*$")
    for sigma, found in zip(sigmas[1:4], learned[1:4], strict=True):
        values.plot(X, found, label=rf"$\sigma$ = {sigma}")
    fine = np.geomspace(0.01, 0.2, 15)
    limits = np.array([env.smoothed_q(X, sigma) for sigma in fine])
    for name, size in (("sup", lambda e: np.abs(e).max(axis=1)), ("RMS", lambda e: np.sqrt((e**2).mean(axis=1)))):
        (line,) = errors.loglog(fine, size(limits - optimal_q(X)), label=name)
        errors.loglog(sigmas, size(learned - optimal_q(X)), "o", color=line.get_color())
    values.set(xlabel="x", title="Learned values against $Q^*$")
    errors.set(xlabel=r"$\sigma$", title="Error to $Q^*$: limit (lines) and learned (dots)")
    values.legend(), errors.legend()
    return figure


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/figures")
    folder.mkdir(parents=True, exist_ok=True)
    for draw in (convergence, smoothing):
        draw(sbq_envs.make("bumps-1d")).savefig(folder / f"bumps-{draw.__name__}.png", dpi=90)
    print("Figures in", folder)
