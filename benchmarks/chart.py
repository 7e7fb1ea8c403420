"""The chart of the README."""

import matplotlib.pyplot as plt

# These rows show the stalls of a real training loop.
IN_THE_LOOP = {"ours, background": "stall", "dcp.async_save": "dcp.async_save", "limit: one copy": "one copy"}


def draw(report, path):
    saves = {name: dict(found) for name, found in report["saves"].items()}
    for name, measure in IN_THE_LOOP.items():
        saves[name]["stall"] = report["stalls"]["fsdp2"][measure]["median"]
    names = sorted(saves, key=lambda name: -saves[name]["stall"])
    colours = [
        "#1f6feb" if name.startswith("ours") else "#c9d1d9" if name.startswith("limit") else "#6e7781" for name in names
    ]
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for axis, kind, title in zip(axes, ("stall", "total"), ("Training waits (s)", "On disk after (s)"), strict=True):
        axis.bar_label(axis.barh(names, [saves[name][kind] for name in names], color=colours), fmt="%.2f", padding=3)
        axis.set(title=title, xticks=[], xmargin=0.15, frame_on=False)
        axis.tick_params(length=0)
    figure.savefig(path, dpi=110)
