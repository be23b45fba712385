"""The `web` command."""

import sys
from contextlib import suppress

import click

from flopcast.base.extras import optional
from flopcast.cli.options import JOB_FLAGS, SERVE_FLAGS
from flopcast.cli.output import warn
from flopcast.cli.rl import RL_FLAGS


@click.command()
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", show_default=True, help="Where to listen.")
@click.option("--port", default=8765, type=click.IntRange(0, 65535), metavar="N", help="8765; 0 takes a free one.")
@click.option("--allow-host", "names", multiple=True, metavar="NAME", help="Another name that browsers may use.")
@click.option("--time-limit", default=60, type=click.IntRange(1, 86_400), metavar="SECONDS", help="Of a request; 60.")
@click.option("--workers", default=8, type=click.IntRange(1, 256), metavar="N", help="Requests at a time; 8.")
@click.option("--open/--no-open", "opens", default=None, help="Open a browser; on by default in a terminal.")
def web(host: str, port: int, names: tuple[str, ...], time_limit: int, workers: int, opens: bool | None) -> None:
    """The same in a browser: a local page and its JSON API.

    It prints its address and runs until Ctrl-C. It needs no internet, and opens no file that a request names.
    """
    import ipaddress

    for package in ("starlette", "uvicorn", "vl_convert"):
        optional(package)
    from flopcast.web.app import listening, serve
    from flopcast.web.pool import Pool

    commands = {"train": JOB_FLAGS, "serve": SERVE_FLAGS, "rl": RL_FLAGS}
    flags = {name: {field: flag for flag, (field, form, _) in own.items() if form} for name, own in commands.items()}
    with listening(host, port) as listener, suppress(KeyboardInterrupt):
        bound, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(bound)
        if not address.is_loopback:
            warn([f"Anyone who can reach {bound} can use this server: it has no login, and no encryption."])
        pool = Pool(workers, time_limit, flags)
        in_url = f"[{bound}]" if address.version == 6 else bound
        url = f"http://{'localhost' if address.is_unspecified else in_url}:{port}/"
        click.echo(url)
        click.echo("flopcast is at this address until you press Ctrl-C.", err=True)
        if sys.stdout.isatty() if opens is None else opens:
            _open_browser(url)
        serve(listener, pool, [host, *names])


def _open_browser(url: str) -> None:
    import os
    import threading
    import webbrowser

    # With no screen, the choice would be a text browser, which takes the terminal and cannot run the page.
    if sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys():
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
