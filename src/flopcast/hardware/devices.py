"""From the name that a driver or a shop gives a GPU to its part in the catalogue."""

import re

_RTX = ("3060", "3090", "4080", "4090", "5080", "5090", "a5000", "a6000")
# Whole names only: an A10 is no A10G, and an A100-PCIE-40GB is not in the catalogue.
_PARTS = {
    r"v100 sxm\d 32gb": "v100-sxm-32gb",
    r"a100 sxm4? 40gb": "a100-sxm-40gb",
    r"a100 sxm4? 80gb": "a100-sxm-80gb",
    r"a100 (80gb pcie|pcie 80gb)": "a100-pcie-80gb",
    r"h100 (80gb( hbm3)?|sxm5( 80gb)?)": "h100-sxm",
    r"h100 pcie": "h100-pcie",
    r"h100 nvl": "h100-nvl",
    r"h800": "h800-sxm",
    r"h200": "h200-sxm",
    r"h200 nvl": "h200-nvl",
    r"gh200( (96|120|480)gb)?": "gh200",
    r"b300( sxm6.*)?": "b300",
    r"rtx 6000 ada( generation)?": "rtx-6000-ada",
    r"rtx pro 6000 blackwell( workstation edition)?": "rtx-pro-6000",
    r"rtx pro 6000 blackwell server edition": "rtx-pro-6000-server",
    **{f"(rtx ?)?{model}": f"rtx-{model}" for model in _RTX},
    **{name: name for name in ("t4", "a10g", "a40", "l4", "l40s", "h20", "b200", "gb10", "gb200", "gb300")},
    **{rf"{name}( oam| vf)?": name for name in ("mi250x", "mi300x", "mi325x", "mi350x", "mi355x")},
}
_BRANDS = ("nvidia", "tesla", "geforce", "amd", "instinct")


def unbranded(device_name: str) -> list[str]:
    return [word for word in re.split(r"[\s_-]+", device_name.strip().lower()) if word not in _BRANDS]


def catalogue_part(device_name: str) -> str | None:
    words = " ".join(unbranded(device_name))
    return next((part for pattern, part in _PARTS.items() if re.fullmatch(pattern, words)), None)
