"""Holds one job at a chosen moment, while the test does something else in its folder."""

import os
import pickle
import sys
import time
import traceback

from tests.support.ranks import launch


class Pause:
    """Happens once. Its state is in files, since the job and the test are different processes."""

    def __init__(self, folder):
        self._reached, self._ended, self._outcomes = (folder / f"pause.{name}" for name in ("reached", "ended", "out"))

    def now(self):
        """In the job: wait until the test has done its part."""
        self._reached.touch()
        while not self._ended.exists():
            time.sleep(0.01)

    def before(self, event, path):
        """In the job: pause just before an audited event, such as `open`, on a path that ends like `path`."""
        sys.addaudithook(lambda name, arguments: name == event and str(arguments[0]).endswith(path) and self.now())

    def end(self):
        self._ended.touch()

    def run(self, job, meanwhile, **options):
        """Return the outcomes of `job`, and what `meanwhile` returned while it was paused. `None` if it never was."""
        if not (pid := os.fork()):
            try:
                self._outcomes.with_suffix(".new").write_bytes(pickle.dumps(launch(job, **options)))
                self._outcomes.with_suffix(".new").rename(self._outcomes)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        try:
            deadline = time.monotonic() + 160
            while not (self._reached.exists() or self._outcomes.exists()) and time.monotonic() < deadline:
                time.sleep(0.01)
            result = meanwhile() if self._reached.exists() else None
        finally:
            self.end()
            os.waitpid(pid, 0)
        return pickle.loads(self._outcomes.read_bytes()), result
