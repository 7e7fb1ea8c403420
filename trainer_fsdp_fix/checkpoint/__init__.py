"""Saving and loading across ranks: describe, agree, write, commit; find, check, fill."""
