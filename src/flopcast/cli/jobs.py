"""Jobs from the files that a command names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flopcast.cli.options import overrides
from flopcast.errors import InputError
from flopcast.job.edit import with_fields, with_paths_from
from flopcast.job.files import Document, read_documents, read_mapping


def job_from(file: str | None, flags: dict[str, Any]) -> Any:
    """The job in the file, if there is one, under the flags."""
    job = {} if file is None else with_paths_from(read_mapping(file), Path(file).parent)
    return with_fields(job, overrides(flags))


def jobs_in(files: tuple[str, ...]) -> Iterator[Document]:
    for file in files:
        try:
            documents = read_documents(file)
        except InputError as error:
            documents = [Document("", error)]
        yield from (Document(place, with_paths_from(job, Path(file).parent)) for place, job in documents)
