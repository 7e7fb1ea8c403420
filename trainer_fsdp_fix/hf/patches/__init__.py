"""Every change that this package makes to another library or to the process.

Each change is declared once, with the types in `declaration`, beside the code that makes it. `registry` collects the
declarations, `version_check` tests them at start-up, and `table` writes them into `docs/patches.md`.
"""
