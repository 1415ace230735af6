"""Learn to order from a uniformly random behaviour policy, and plot the result beside the optimal policy.

python examples/inventory_policy.py [FOLDER] [STEPS]
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from sbq_torch import evaluate, plan_study

if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/figures")
    (run,) = plan_study("inventory", "q-measure", out=folder)  # which applies the benchmark's preset
    trainer = run.trainer()
    trainer.train(max(int(sys.argv[2] if len(sys.argv) > 2 else run.steps) - trainer.steps, 0))
    env, reference = trainer.env, trainer.env.reference()
    excess = evaluate(trainer.agent, env, episodes=300).returns.mean() / reference.scores.best - 1
    print(f"cost above the reference: {excess:.1%}")
    assert excess < 0.25

    levels = np.linspace(0, env.params.capacity, 61)
    stock = np.stack(np.meshgrid(levels, levels), axis=-1).reshape(-1, 2)
    policies = {"Learned": trainer.agent.predict(stock, deterministic=True)[0], "Optimal": reference.orders(stock)}
    figure = Figure(figsize=(7.5, 6.5), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    for item, row in enumerate(panels):
        for axes, (name, orders) in zip(row, policies.items(), strict=True):
            mesh = axes.pcolormesh(levels, levels, orders[:, item].reshape(61, 61), vmin=0, vmax=env.params.max_order)
            axes.set(title=f"{name} order of item {item}", xlabel="stock of item 0", ylabel="stock of item 1")
            axes.label_outer()
    figure.colorbar(mesh, ax=panels, label="units ordered")
    figure.savefig(folder / "inventory-policy.png", dpi=90)
