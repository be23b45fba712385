"""Draw the heat maps in docs/study again, in about two minutes. It needs the `report` extra.

python scripts/study_maps.py
"""

from pathlib import Path

import flopcast
from flopcast.io.files import read_mapping

ROOT = Path(__file__).parents[1]
# What each map's command in docs/study.md varies beyond its file.
GRIDS = {
    "memory": {"system.gpu.memory_gb": "16..1024", "system.gpu.memory_gb_s": range(2000, 16001, 2000)},
    "compute": {},
    "domain": {},
}

if __name__ == "__main__":
    for name, grid in GRIDS.items():
        found = flopcast.sweep(read_mapping(str(ROOT / f"examples/studies/{name}-map.yaml")), grid)
        flopcast.charts(found)["heat_map"].save(ROOT / f"docs/study/{name}.svg")
