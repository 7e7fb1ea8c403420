"""Lists the orders in which another program's optimizer may have numbered the parameters of a live model."""

from collections.abc import Iterable, Mapping

from trainer_fsdp_fix.backends.optimizer import LiveOptimizer
from trainer_fsdp_fix.checkpoint.load.source import GroupedNames, LiveParameters
from trainer_fsdp_fix.hf.weights.live_model import LiveModel


def describe_parameters(
    live: LiveOptimizer, models: Mapping[str, LiveModel], orders: Iterable[GroupedNames] = ()
) -> LiveParameters:
    """Return what a load needs to match an optimizer's saved parameter indices to the names of live weights.

    Args:
        models: Those that the optimizer may step, by the prefix of their parameters' names.
        orders: Further groups that the indices may refer to, which are tried after the live optimizer's own.
    """
    weights = {prefix + weight.name: weight for prefix, model in models.items() for weight in model.weights}
    names = live.names
    prefix = max((prefix for prefix in models if all(name.startswith(prefix) for name in names)), key=len, default="")
    candidates: list[GroupedNames] = []
    if live.keeps_order:
        candidates.append([group.names for group in live.groups])
    in_one_group = [name for name, weight in weights.items() if weight.trainable and name in names]
    with_frozen = [name for name, weight in weights.items() if not weight.is_buffer and name.startswith(prefix)]
    candidates += [*orders, [in_one_group], [with_frozen]]
    return LiveParameters({name: weight.spec.shape for name, weight in weights.items()}, candidates, prefix)
