"""`Receipt`: a store's record of the objects that one upload writes. It is the proof that those objects are ours.

It is written before the first of them, and deleted after the last, so whatever a killed job leaves can be swept.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from trainer_fsdp_fix.formats.json_values import count, relative_path, typed
from trainer_fsdp_fix.storage.stores.base import UPLOADS, StoredObject

_NAME = re.compile(r"([^/]+)\.([0-9a-f]{16})\.json")


@dataclass(frozen=True)
class Receipt:
    """The objects of the save `save_id` in the folder `name`. Their tags are empty until all have arrived.

    Tags count only at the `location` for which they were recorded. A copy of the store that another tool has made has
    other tags.
    """

    name: str
    save_id: str
    location: str
    objects: Mapping[str, StoredObject]

    @property
    def path(self) -> str:
        """Where it is kept in its store."""
        return f"{UPLOADS}/{self.name}.{self.save_id}.json"

    def describes(self, path: str, found: StoredObject, location: str) -> bool:
        """Return whether an object in the store at `location` is, as far as can be told, what this upload wrote."""
        recorded = self.objects.get(path)
        if recorded is None or recorded.size != found.size:
            return False
        return not recorded.tag or recorded.tag == found.tag or location != self.location

    def encode(self) -> bytes:
        """Return the content of its object."""
        return json.dumps({"location": self.location, "objects": self.objects}).encode()

    @classmethod
    def decode(cls, filename: str, text: bytes) -> "Receipt | None":
        """Parse an object in the folder of receipts. One that is not a valid receipt proves nothing, and is `None`."""
        try:
            match, document = _NAME.fullmatch(filename), json.loads(text)
            objects = {
                relative_path(path): StoredObject(count(size), typed(tag, str))
                for path, (size, tag) in typed(document["objects"], dict).items()
            }
            return cls(match[1], match[2], typed(document["location"], str), objects) if match else None
        except (KeyError, TypeError, ValueError, RecursionError):
            return None


def checkpoint_of(filename: str) -> str | None:
    """Return the name of the checkpoint that a receipt of this name is for, or `None` if it is no receipt's name."""
    match = _NAME.fullmatch(filename)
    return match[1] if match and match[1] not in (".", "..") else None
