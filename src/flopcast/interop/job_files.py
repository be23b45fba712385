"""Jobs from users' files. A launch configuration is imported on the way."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flopcast.base.errors import InputError
from flopcast.io.files import Document, existing_path, name_of, parse_documents, parse_mapping, read_text
from flopcast.job.edit import in_every_phase, with_fields, with_paths_from
from flopcast.job.schema import Job
from flopcast.results.result import amended

if TYPE_CHECKING:
    from flopcast.interop.launch.importing import Configuration, Imported

_JOB_KEYS = set(Job.__struct_fields__) - {"model"} | {"phases", "plans", "assumed"}  # the last two mark a stored result
_FINETUNING_KEYS = {"dataset", "base_model"}  # beside them, ms-swift's `system` and Axolotl's `rl` mark no job


class LaunchJob(dict[str, Any]):
    """An imported job, with what its result must disclose."""

    def __init__(self, file: "Configuration") -> None:
        imported = file.imported()
        super().__init__(imported.complete())
        self.assumed, self.warnings, self.routine = imported.assumed, imported.warnings, imported.routine


def read_job(file: str, fields: Mapping[str, Any]) -> "dict[str, Any] | Configuration":
    """The one job or launch configuration in the file, under the dotted fields."""
    text = text_of(file)
    if launch := _launch_in(text, file, fields)[0]:
        return launch
    return dict(under(with_paths_from(parse_mapping(text, name_of(file)), Path(file).parent), fields))


def jobs_in(files: tuple[str, ...], fields: dict[str, Any] | None = None) -> Iterator[Document]:
    """`fields` are for launch configurations, which cannot be read without them. The caller applies them to a job."""
    for file in files:
        place = ""
        try:
            launch, documents = _launch_in(text_of(file), file, fields or {})
            place = name_of(file)
            documents = [Document(place, LaunchJob(launch))] if launch else documents
        except InputError as error:
            documents = [Document(place, error)]
        for place, job in documents:
            yield Document(place, job if isinstance(job, LaunchJob) else with_paths_from(job, Path(file).parent))


def under(job: Any, fields: Mapping[str, Any]) -> Any:
    """A job of `jobs_in`, with the fields applied."""
    if isinstance(job, LaunchJob):
        return dict(job)
    of_one_phase = {field: value for field, value in fields.items() if field.startswith("phases")}
    others = {field: value for field, value in fields.items() if field not in of_one_phase}
    return with_fields(in_every_phase(job, lambda each: with_fields(each, others)), of_one_phase)


def with_notes(result: Any, job: Any) -> Any:
    """The result, with the defaults and warnings of the import that its job came from."""
    return with_import_notes(result, job) if result and isinstance(job, LaunchJob) else result


def with_import_notes(result: Any, imported: "LaunchJob | Imported") -> Any:
    notes = {"assumed": [*imported.assumed, *result.assumed]} if hasattr(result, "assumed") else {}
    if hasattr(result, "warnings"):
        news = (warning for warning in result.warnings if not warning.startswith(imported.routine))
        notes["warnings"] = [*imported.warnings, *news]
    return amended(result, **notes)


def text_of(file: str) -> str:
    return read_text(without_recipe(file))


def without_recipe(file: str) -> str:
    """FILE.py:NAME is one recipe of a file."""
    recipe = None if existing_path(file) else re.fullmatch(r"(.+\.py):\w+", file)
    return recipe[1] if recipe else file


def is_job(table: Mapping[Any, Any]) -> bool:
    return bool(_JOB_KEYS & table.keys()) and not _FINETUNING_KEYS & table.keys()


def _launch_in(text: str, file: str, fields: Mapping[str, Any]) -> "tuple[Configuration | None, list[Document]]":
    """The launch configuration, or else the documents. A plain job does not wait for the importer to load."""
    name, documents, problem = name_of(file), list[Document](), None
    try:
        documents = parse_documents(text, name)
    except InputError as error:
        problem = error
    tables = [document.content for document in documents if isinstance(document.content, Mapping)]
    if not any(map(is_job, tables)):
        from flopcast.interop.launch.formats import UnknownFormatError
        from flopcast.interop.launch.importing import Configuration

        try:
            return Configuration(text, fields, name, Path(file).parent), []
        except UnknownFormatError as error:
            problem = InputError(f"{name}: {error}") if Path(file).suffix in (".sh", ".py") else problem
        except InputError as error:
            raise InputError(str(error) if str(error).startswith(name) else f"{name}: {error}") from None
    if problem:
        raise problem
    return None, documents
