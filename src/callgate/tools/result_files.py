"""Take the files out of a tool's result, and tell how they bear on its trust."""

import re
from collections.abc import Callable, Mapping

from pydantic_core import to_json

from callgate.files import MAX_FILE_BYTES, MAX_FILES, File
from callgate.tools.schema_walk import Json
from callgate.tools.trust import FIELD_NAME, WHOLE, Trust

# The quotes inside a JSON string are escaped, so this matches only a whole object.
_DESCRIPTION = re.compile(r'\{"file":(null|"(?:[^"\\]|\\.)*+"),"media_type":"[a-z/]+","bytes":[0-9]+\}')
_ONLY_STRUCTURE = re.compile(rf'(?:[\[\]{{}},]|null|"{FIELD_NAME.pattern}":)*+')


def describe(file: File) -> Json:
    """Return the object that stands in a file's place in a result's JSON."""
    return {"file": file.name, "media_type": file.media_type, "bytes": len(file.data)}


class ResultFiles:
    """The files of one result, in order."""

    def __init__(self) -> None:
        self.kept: list[File] = []
        self.is_trusted: dict[str, bool] = {}
        """By the JSON of each file's description. The model sees that of a file which was left out, too."""
        self.count = self._bytes = 0

    def add(self, file: File) -> Json:
        """Keep a file if it is within the limits, and return its description."""
        self.count, self._bytes = self.count + 1, self._bytes + len(file.data)
        if self.count <= MAX_FILES and self._bytes <= MAX_FILE_BYTES:
            self.kept.append(file)
        text = to_json(description := describe(file)).decode()
        self.is_trusted[text] = file.trusted and self.is_trusted.get(text, True)
        return description

    def clear(self) -> None:
        self.kept, self.is_trusted, self.count, self._bytes = [], {}, 0, 0

    def note(self) -> str:
        """Tell the model of any files that were left out."""
        if len(self.kept) == self.count:
            return ""
        return (
            f"\n[Files were left out: you get only the first {len(self.kept)} of {self.count:,}. "
            f"A result may have {MAX_FILES} files, of {MAX_FILE_BYTES:,} bytes together.]"
        )


def trust_with_files(
    result: str | None, is_trusted: Mapping[str, bool], trust_in: Callable[[str | None], Trust]
) -> Trust:
    """Tell how far a result with files can be trusted. Each file answers for itself, and `trust_in` for the rest."""
    taints = not all(is_trusted.values())
    if result is None:
        return Trust(taints or trust_in(None).taints)
    trusted_names = []

    def blank(description: re.Match[str]) -> str:
        if is_trusted.get(description[0]):
            trusted_names.append(description[1])
        return "null" if description[0] in is_trusted else description[0]

    rest = _DESCRIPTION.sub(blank, result)
    of_rest = Trust(taints=False) if rest != result and _ONLY_STRUCTURE.fullmatch(rest) else trust_in(rest)
    parts = [part for part in (rest if of_rest.trusted == WHOLE else of_rest.trusted, *trusted_names) if part]
    return Trust(taints or of_rest.taints, f"[{','.join(parts)}]" if parts else None)
