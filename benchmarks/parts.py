"""The parts of the benchmark. Each returns its results, and its targets as (what, measured, limit)."""

import collections
import functools
import shutil
import statistics
from importlib.metadata import version

from benchmarks import gpu_memory, parallel, scale, simulation, speed, stalls, transfers
from tests.support.device import ON_GPU
from tests.support.ranks import run

MB = 1e6


def on(ranks, job, *arguments):
    return run(functools.partial(job, *arguments), ranks, timeout=3000)


def medians(timings):
    return {kind: statistics.median(one[kind] for one in timings) for kind in ("stall", "total")}


def spread(values):
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def spreads(seconds):
    return {name: spread(values) for name, values in seconds.items()}


def stall_targets(case, found, limit, measure="one copy"):
    median = {name: one["median"] for name, one in found.items()}
    targets = [(f"stall / {measure}, {case}", median["stall"] / median[measure], limit)]
    targets.append((f"first stall / a later one, {case}", median["first stall"] / median["stall"], 2))
    if "dcp.async_save" in median:
        targets.append((f"stall / dcp.async_save's, {case}", median["stall"] / median["dcp.async_save"], 0.5))
    return targets


def quick(root, ranks, rounds):
    found = spreads(on(ranks, stalls.stalls, root, "fsdp2", rounds, stalls.whole_model, True)[0])
    return {"quick": found}, stall_targets("fsdp2", found, 1.0)


def in_the_loop(root, ranks, rounds):
    results, targets = quick(root / "fsdp2", ranks, 2 * rounds)
    found = {"fsdp2": results["quick"]}
    for backend in ("fsdp1", "zero2", "zero3"):
        found[backend] = spreads(on(ranks, stalls.stalls, root / backend, backend, rounds)[0])
        targets += stall_targets(backend, found[backend], 1.5)
    for case, build in {"99% frozen": stalls.mostly_frozen, "LoRA": stalls.with_lora}.items():
        found[case] = spreads(on(ranks, stalls.stalls, root / build.__name__, "fsdp2", rounds, build)[0])
        narrow = on(ranks, stalls.stalls, root / case, "fsdp2", rounds, functools.partial(build, **stalls.NARROW))[0]
        found[case]["a narrow model's"] = spread(narrow["stall"])
        targets += stall_targets(case, found[case], 1.5, "a narrow model's")
    whole_cost = spreads(on(ranks, stalls.whole_cost, root / "cost", rounds)[0])
    return {"stalls": found, "seconds a step": whole_cost}, targets


def saves_and_loads(root, ranks, rounds):
    timings = on(ranks, speed.saves, root, rounds)[0]
    timings |= {f"stock ZeRO-{n}": on(ranks, speed.zero_saves, root, f"zero{n}", rounds)[0] for n in (2, 3)}
    saves = {name: medians(found) for name, found in timings.items()}
    blocking = saves["ours, blocking"]["total"]
    targets = [
        ("blocking save / write and fsync", blocking / saves["limit: write and fsync"]["total"], 1.15),
        ("blocking save / dcp.save", blocking / saves["dcp.save"]["total"], 1),
    ]
    results = {"saves": saves, "on disk": spreads({name: totals(found) for name, found in timings.items()})}
    loads = {}
    for count in (ranks, 3 if ranks == 2 else ranks - 1):
        layout = f"{count} ranks"
        # Loads are short, and a virtual machine's page cache makes them noisy.
        timings = on(count, speed.loads, root, 3 * rounds)[0]
        loads[layout] = spreads({name: totals(found) for name, found in timings.items()})
        median = {name: found["median"] for name, found in loads[layout].items()}
        targets.append((f"resume on {layout} / read", median["ours"] / median["limit: read"], 1.3))
        targets.append((f"resume on {layout} / dcp.load", median["ours"] / median["dcp.load"], 1))
    return results | {"loads": loads}, targets


def totals(timings):
    return [one["total"] for one in timings]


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
    for name, size in sizes.items():
        found = on(
            ranks, stalls.stalls, root / f"{name} in the loop", "fsdp2", 3, functools.partial(scale.sized, *size)
        )
        seconds[name] |= {phase: statistics.median(found[0][phase]) for phase in ("stall", "on disk")}
    growth = [
        (f"{phase} at {large}", seconds[large][phase] / seconds[small][phase], 10)
        for small, large in (("small", "ten times the bytes"), ("few", "ten times the tensors"))
        for phase in seconds[small]
    ]
    frozen = on(ranks, scale.frozen, root / "frozen")[0]
    crowded = on(ranks, scale.beside_checkpoints, root / "crowded")[0]
    planning = simulation.simulate()
    return {"frozen": frozen, "scaling": seconds, "beside checkpoints": crowded, "planning": planning}, [
        ("written / trainable state, 92% frozen", frozen, 1.1),
        *growth,
        ("time beside 1,000 checkpoints / beside 1", crowded["1000"] / crowded["1"], 1.25),
        ("seconds to plan 405B on 1,024 ranks", planning["seconds"], 5),
        ("most copies of files that one of those ranks receives", planning["most copies that a rank receives"], 16),
    ]


def tensor_parallelism(root, ranks, rounds):
    """Always on two ranks. Each layout needs a job of its own, so the jobs take turns."""
    on(1, parallel.make_model, root / "model")
    seconds, added = {name: collections.defaultdict(list) for name in parallel.LAYOUTS}, {}
    for turn, name in enumerate(2 * list(parallel.LAYOUTS)):
        found = on(2, parallel.measure, root / str(turn), root / "model", name, rounds)
        added[name] = max(peak for _, peak in found)
        for phase, values in found[0][0].items():
            seconds[name][phase] += values
        shutil.rmtree(root / str(turn))
    tp, fsdp = spreads(seconds["tp"]), spreads(seconds["on-load"])
    saves = ("blocking save", "background save")
    planning = simulation.simulate(simulation.LLAMA_70B, tp_size=8)
    results = {"TP": tp, "FSDP": fsdp, "save memory": {"TP": added["tp"], "FSDP": added["on-load"]}}
    return {"tensor parallelism": results | {"planning": planning}}, [
        *((f"{one} under TP / under FSDP", tp[one]["median"] / fsdp[one]["median"], 1.25) for one in saves),
        ("MB added by a blocking save under TP", added["tp"] / MB, 256),
        ("seconds to plan 70B at TP 8 on 1,024 ranks", planning["seconds"], 5),
        ("MB of its manifest", planning["bytes of the manifest"] / MB, 4),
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


def remote(root, ranks, rounds, endpoint=None):
    with transfers.bucket_at(endpoint) as url:
        layers = transfers.LAYERS if endpoint else transfers.LAYERS_FOR_MOTO
        found = on(ranks, transfers.measure, root, url, layers, rounds)
        downloads = on(ranks, transfers.download_memory, root, found[0]["last"])
    seconds = spreads(found[0]["seconds"])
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
    "quick": quick,
    "stalls": in_the_loop,
    "speed": saves_and_loads,
    "memory": memory,
    "scaling": scaling,
    "parallel": tensor_parallelism,
    "checks": checks,
    "remote": remote,
    "plan": plan,
}
