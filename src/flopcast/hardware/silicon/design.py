"""The chip that a file of technology and budgets describes."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from msgspec import structs

from flopcast.base.errors import InputError
from flopcast.base.notes import Notes
from flopcast.hardware.catalogue import chip_figures, is_design, load_chip, own_figures
from flopcast.hardware.silicon.derive import derive
from flopcast.hardware.silicon.fields import FIRST_CHIP
from flopcast.hardware.silicon.records import ChipDesign
from flopcast.job.validate import checked_value

__all__ = ["ChipDesign", "derive_chip"]


def derive_chip(source: str | PathLike[str] | Mapping[str, Any]) -> ChipDesign:
    """Derive clocks, rates, sizes and links from a chip file, or from the same keys as a dict.

    The result's `chip` works as `system.gpu` in any job. Raises InputError for bad input.
    """
    given = checked_value(source, str | dict[str, Any], "chip")
    table = own_figures({"base": given} if isinstance(given, str) else given, Notes(), Path(), "")
    if not is_design(table):
        what = table.get("base") or table.get("name") or "the table"
        use = f"A datasheet is a job's --gpu as it stands. {FIRST_CHIP}"
        raise InputError(f"chip: {what} has no technology and no budgets. {use}")
    design = derive(table, "").design
    load_chip(table, Notes())  # what a job would refuse is refused here too
    notes = Notes()
    gpu = {key: value for key, value in chip_figures(table, design.gpu, notes).items() if key != "name"}
    for key in sorted(table.keys() & design.gpu.keys()):
        figure = design.gpu[key] if isinstance(design.gpu[key], str) else f"{design.gpu[key]:.4g}"
        notes.assume(key, table[key], f"in jobs, in place of the {figure} of the parts")
    return structs.replace(design, gpu=gpu, assumed=design.assumed + notes.assumed)
