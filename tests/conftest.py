import contextlib
import os
import sys

# Set before torch is imported: ranks are forked from this process, which must not have started thread pools.
os.environ.update(
    OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", PYTORCH_NVML_BASED_CUDA_CHECK="1"
)
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1", HF_DEACTIVATE_ASYNC_LOAD="1")

if os.environ.get("TEST_DEVICE") == "cuda":
    os.environ.update(DS_ACCELERATOR="cuda", NVIDIA_TF32_OVERRIDE="0")  # Results are compared with the CPU's.
else:
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]  # DeepSpeed calls ninja.

# There are more ranks than cores. Under the default policy, gloo's socket thread preempts the thread that holds its
# lock, and then spins on that lock for a whole time slice. Child processes inherit the policy.
with contextlib.suppress(OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(item.callspec.id in mark.args for mark in item.iter_markers("slow_cases")):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def reference_runs(tmp_path_factory):
    """Give `reference` a folder that all pytest workers of this run share."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "reference-runs"
    folder.mkdir(exist_ok=True)
    os.environ["TEST_REFERENCE_RUNS"] = str(folder)


@pytest.fixture
def disks(tmp_path):
    from tests.support.ranks import Disks

    return Disks(tmp_path)


@pytest.fixture(scope="session")
def s3_server():
    from tests.support.buckets import running_server

    with running_server() as endpoint:
        yield endpoint


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """A new bucket on a server on loopback. The variables point every client there, with static keys."""
    from tests.support.buckets import Bucket, variables_for

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in variables_for(s3_server).items():
        monkeypatch.setenv(name, value)
    made = Bucket(s3_server)
    yield made
    made.heal()
