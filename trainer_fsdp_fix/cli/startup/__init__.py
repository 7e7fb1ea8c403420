"""The folder that is put on `PYTHONPATH`, so that the flag reaches child processes. It must hold no other module."""
