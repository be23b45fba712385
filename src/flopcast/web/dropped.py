"""The files that come with a question from the page. They stand in for the disk."""

from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

import msgspec

from flopcast.base.errors import InputError


class Dropped(Mapping[str, bytes]):
    """A browser gives no folders, so a path that one file names finds another by its last part."""

    def __init__(self, files: object) -> None:
        try:
            self._contents = msgspec.convert(files, dict[str, bytes])  # from base64, as they may be in any encoding
        except msgspec.ValidationError:
            raise InputError("files: expected the content of each, in base64.") from None
        self.read: list[str] = []

    def __getitem__(self, path: str) -> bytes:
        name = path if path in self._contents else PurePosixPath(path).name
        if name != path and [name] == self.read[:1]:  # ../base/config.yaml is not the config.yaml that names it
            raise KeyError(path)
        content = self._contents[name]
        self.read.append(name)
        return content

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __len__(self) -> int:
        return len(self._contents)
