"""The parts of the benchmark. Each returns its results, and its targets as (what, measured, limit)."""

import functools
import statistics
from importlib.metadata import version

from benchmarks import gpu_memory, scale, speed, transfers
from tests.support.device import ON_GPU
from tests.support.ranks import run

MB = 1e6


def on(ranks, job, *arguments):
    return run(functools.partial(job, *arguments), ranks, timeout=3000)


def medians(timings):
    return {kind: statistics.median(one[kind] for one in timings) for kind in ("stall", "total")}


def saves_and_loads(root, ranks, rounds):
    timings, overlap = on(ranks, speed.saves, root, rounds)[0]
    timings |= {f"stock ZeRO-{n}": on(ranks, speed.zero_saves, root, f"zero{n}", rounds)[0] for n in (2, 3)}
    saves = {name: medians(found) for name, found in timings.items()}
    large = on(ranks, scale.stall_with_large_tensors, root / "large")[0]
    blocking = saves["ours, blocking"]["total"]
    targets = [
        ("stall / one copy", saves["ours, background"]["stall"] / saves["limit: one copy"]["total"], 1.5),
        ("stall / one copy, large tensors", large, 1.5),
        ("blocking save / write and fsync", blocking / saves["limit: write and fsync"]["total"], 1.25),
        ("blocking save / dcp.save", blocking / saves["dcp.save"]["total"], 1),
    ]
    loads, fastest = {}, {}
    for count in (ranks, 3 if ranks == 2 else ranks - 1):
        layout = f"{count} ranks"
        # Loads are short, and a virtual machine's page cache makes them noisy.
        timings = on(count, speed.loads, root, 3 * rounds)[0]
        loads[layout] = {name: medians(found)["total"] for name, found in timings.items()}
        fastest[layout] = {name: min(one["total"] for one in found) for name, found in timings.items()}
        targets.append((f"resume on {layout} / read", loads[layout]["ours"] / loads[layout]["limit: read"], 1.5))
        targets.append((f"resume on {layout} / dcp.load", loads[layout]["ours"] / loads[layout]["dcp.load"], 1))
    results = {"saves": saves, "overlap": overlap, "stall with large tensors": large}
    return results | {"loads": loads, "fastest loads": fastest}, targets


def memory(root, ranks, rounds):
    added = max(on(ranks, scale.save_memory, root / "memory"), key=lambda added: added["blocking"])
    growth = max(on(ranks, scale.growth, root / "growth"))
    (checkpoint,) = (root / "memory").glob("checkpoint-*")
    pretrained = {n: max(on(n, scale.pretrained_memory, checkpoint), key=lambda found: found["peak"]) for n in (2, 4)}
    export = on(1, scale.export_memory, checkpoint, root / "exported")[0]
    targets = [
        ("MB added by a blocking save", added["blocking"] / MB, 256),
        ("MB beyond the snapshot", (added["background"] - added["this rank's state"]) / MB, 256),
        ("MB gained from save 5 to save 50", growth / MB, 34),  # Two transfer windows.
        ("MB added by export", export / MB, 512),
    ]
    for count, found in pretrained.items():
        extra = (found["peak"] - found["shard"]) / MB
        targets.append((f"MB beyond the shard in load_pretrained, {count} ranks", extra, 256))
    results = {"save memory": added, "growth over 45 saves": growth}
    return results | {"load_pretrained": pretrained, "export memory": export}, targets


def scaling(root, ranks, rounds):
    sizes = {"small": (200, 4), "ten times the bytes": (632, 4), "few": (16, 10), "ten times the tensors": (16, 100)}
    seconds = {name: on(ranks, scale.seconds_for, root / name, *size)[0] for name, size in sizes.items()}
    frozen = on(ranks, scale.frozen, root / "frozen")[0]
    crowded = on(ranks, scale.beside_checkpoints, root / "crowded")[0]
    planning = scale.planning()
    return {"frozen": frozen, "scaling": seconds, "beside checkpoints": crowded, "planning": planning}, [
        ("written / trainable state, 92% frozen", frozen, 1.1),
        ("time at ten times the bytes", seconds["ten times the bytes"] / seconds["small"], 10),
        ("time at ten times the tensors", seconds["ten times the tensors"] / seconds["few"], 10),
        ("time beside 1,000 checkpoints / beside 1", crowded["1000"] / crowded["1"], 1.25),
        ("seconds to plan 405B on 1,024 ranks", planning, 5),
    ]


def checks(root, ranks, rounds):
    backends = ("fsdp1", "fsdp2", "zero2", "zero3")
    layout = {name: on(ranks, scale.layout_check, root / name, name)[0] for name in backends}
    between = {name: on(ranks, scale.between_steps, root / name, name)[0] for name in ("fsdp2", "zero3")}
    targets = [
        (f"layout check / forward pass, {name}", found["seconds"] / found["forward pass"], 1.5)
        for name, found in layout.items()
        if name != "zero2"  # Its forward pass gathers nothing.
    ]
    return {"layout check": layout, "between steps": between}, targets


def spread(values):
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def remote(root, ranks, rounds, endpoint=None):
    with transfers.bucket_at(endpoint) as url:
        layers = transfers.LAYERS if endpoint else transfers.LAYERS_FOR_MOTO
        found = on(ranks, transfers.measure, root, url, layers, rounds)
        downloads = on(ranks, transfers.download_memory, root, found[0]["last"])
    seconds = {name: spread(values) for name, values in found[0]["seconds"].items()}
    added = {"upload": max(one["memory"] for one in found), "download": max(downloads)}

    def ratio(name, *baselines):
        return seconds[name]["median"] / min(seconds[baseline]["median"] for baseline in baselines)

    results = {"server": "given with --s3" if endpoint else "moto", "obstore": version("obstore")}
    results |= {"bytes": found[0]["bytes"], "rounds": rounds, "seconds": seconds, "memory": added}
    return {"remote": results}, [
        ("upload / bare obstore", ratio("upload", "bare upload"), 1.25),
        ("download / bare obstore", ratio("download", "bare download, whole files", "bare download, ranges"), 1.25),
        ("MB added by an upload", added["upload"] / MB, 256),
        ("MB added by a download", added["download"] / MB, 256),
        ("stall with a remote / without", ratio("stall, remote", "stall, no remote"), 1.25),  # It varies by a quarter.
        ("stall during an upload / without a remote", ratio("stall, during an upload", "stall, no remote"), 1.25),
    ]


def plan(root, ranks, rounds):
    """Only on GPUs. The tests compare the estimate with CPU ranks."""
    peaks, targets = {}, []
    for backend, accumulation, checkpointing in gpu_memory.CASES if ON_GPU else ():
        name = f"{backend}, accumulation {accumulation}, checkpointing {'on' if checkpointing else 'off'}"
        peaks[name] = found = on(ranks, gpu_memory.step_peak, root, backend, accumulation, checkpointing)[0]
        targets.append((f"error of plan, {name}", abs(found["estimated"] / found["measured"] - 1), 0.1))
    return {"peak of a step": peaks} if peaks else {}, targets


PARTS = {
    "speed": saves_and_loads,
    "memory": memory,
    "scaling": scaling,
    "checks": checks,
    "remote": remote,
    "plan": plan,
}
