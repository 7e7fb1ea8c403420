"""Ways to damage a file or to die, and a check of a folder that does not use the package."""

import itertools
import json
import math
import os
import signal
import sys
import threading

import xxhash

_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "open"}


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "flip": flip_a_byte,
    "truncate": lambda path: os.truncate(path, path.stat().st_size // 2),
    "delete": os.unlink,
}


def watch_changes(die_at=None, ignore=(), instead=None):
    """Lists this process's changes to files from now on, and sends it SIGKILL just before change number `die_at`.

    The list is printed first, so that the log says how far the process got. Given `instead`, it calls that and lives.
    """
    seen, events = [], _CHANGES.difference(ignore)

    def hook(event, arguments):
        if event in events and "__pycache__" in str(arguments[0]):
            return  # The first import of a module may write its bytecode, and later ones do not.
        if event in events and (event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            if len(seen) == die_at and instead:
                seen.append("paused")
                instead()
            elif len(seen) == die_at:
                print(*seen, sep="\n", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            seen.append(f"{event} {arguments[1] if event == 'os.rename' else arguments[0]}")

    sys.addaudithook(hook)
    return seen


def before_each_write(action):
    """Call `action` in any background thread that is about to open a file of tensors."""

    def hook(event, arguments):
        if (
            event == "open"
            and str(arguments[0]).endswith(".safetensors")
            and threading.current_thread() is not threading.main_thread()
        ):
            action()

    sys.addaudithook(hook)


def fail_to_open(path, code, times=None, after=0):
    """From now on, opening a path that ends like `path` raises this error, so many times or for good.

    The first `after` attempts still succeed.
    """
    attempts = itertools.count(-after)

    def hook(event, arguments):
        if event == "open" and str(arguments[0]).endswith(path) and 0 <= next(attempts) < (times or math.inf):
            raise OSError(code, os.strerror(code))

    sys.addaudithook(hook)


def assert_all_whole(root):
    """Every `checkpoint-N` in `root` has each file that its manifest lists."""
    for folder in root.glob("checkpoint-*"):
        for path, record in json.loads((folder / "fsdp_safe.json").read_text())["files"].items():
            assert [xxhash.xxh3_64_hexdigest((folder / path).read_bytes())] == record["xxh3"], folder / path
