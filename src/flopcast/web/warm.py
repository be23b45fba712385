"""Everything that a worker needs. Importing this also tries it, so that a forked worker starts warm."""

from flopcast.base.errors import InputError
from flopcast.io.files import decode, parse_mapping, without_files
from flopcast.job.validate import checked
from flopcast.web import api, page, view
from flopcast.web.dropped import Dropped
from flopcast.web.form import Flags

_SMALL_JOBS = (
    {"train": {"seq_len": 2048, "global_batch": 8}},
    {"serve": {"input_len": 128, "output_len": 8, "concurrency": 1}, "plan": {"tp": 2}},
    {"rl": {"rollouts": 16, "prompt_len": 64, "response_len": 64}},
)


def answer(path: str, body: bytes, flags: Flags) -> object:
    try:
        fields = parse_mapping(decode(body, "request.json"), "request.json")
    except InputError as error:
        raise InputError(str(error).replace("request.json", "request", 1)) from None
    if path in api.ROUTES:
        record, function = api.ROUTES[path]
        return function(checked(fields, record, ""))
    record, page_function = page.ROUTES[path]
    with without_files(dropped := Dropped(fields.pop("files", {}))):
        return page_function(checked(fields, record, ""), page.Context(flags, dropped))


for _job in _SMALL_JOBS:
    _whole = {"model": "llama-3.2-1b", "system": {"gpu": "h100", "gpus": 2}, **_job}
    view.view_of(api.ROUTES["/api/search"][1](api.Search(_whole, 1)))
