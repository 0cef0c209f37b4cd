"""`jetfleet server keys`. These work on the server's folder, and take effect when it next starts."""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal

import typer

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.wording import counted, some
from jetfleet_server.cli.options import AsJson, ReadServerFolder, ServerFolder, group, needing_server_extra
from jetfleet_server.cli.output import print_json, say
from jetfleet_server.core.config import load_config
from jetfleet_server.core.home import Home
from jetfleet_server.store.authority import Authority, add_authority, add_signing_key, superseded_keys

app = group("Replace the signing key or the CA, without visiting a device.")


@app.command()
def rotate(
    which: Annotated[Literal["signing", "ca"], typer.Argument(help="The key to replace.")], folder: ServerFolder
) -> None:
    """Make a new signing key or CA. The old one stays in use for devices that have not received the new one."""
    config = load_config(home := Home(folder))
    (add_authority if which == "ca" else add_signing_key)(home)
    _log(home, f"A new {which} key, made on the server")
    say("Made. Restart the server, take a new backup, and follow the devices with `jetfleet server keys show`.")
    if which == "ca" and config.brokers:
        say("First give the brokers new files with `jetfleet server keys for-broker`, or they will refuse the server.")


@app.command()
def show(folder: ReadServerFolder, as_json: AsJson = False) -> None:
    """Show which devices still depend on an older key, CA or address."""
    behind, fingerprint = _devices_behind(home := Home(folder)), Authority(home).fingerprint
    older = [path.name for path in superseded_keys(home)]
    if as_json:
        print_json({"fingerprint": fingerprint, "superseded": older, "behind": behind})
        return
    say(f"The CA's fingerprint is {fingerprint}. Older keys: {', '.join(older) or 'none'}.")
    say(
        f"Not yet confirmed by {counted(len(behind), 'device')}: {some(behind, 20)}."
        if behind
        else "Every device has the newest keys and addresses."
    )


@app.command()
def retire(
    folder: ServerFolder,
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Delete the keys even if some devices still need them. Those must then be enrolled again."
        ),
    ] = False,
) -> None:
    """Delete the older keys, so that nothing signed with them is trusted any more."""
    behind, older = _devices_behind(home := Home(folder)), superseded_keys(home)
    if not older:
        raise JetfleetError("There are no older keys.", "`jetfleet server keys rotate` makes a new one.")
    if behind and not force:
        raise JetfleetError(
            f"{some(behind)} would be cut off.",
            "Restart the server if you have not yet, and wait for those devices to get the new keys. Otherwise "
            "revoke them, or add --force.",
        )
    for path in older:
        path.unlink()
        path.with_suffix(".crt").unlink(missing_ok=True)
    _log(home, f"Retired {', '.join(path.name for path in older)}, on the server")
    say(f"Retired. Restart the server. After a new CA, operators log in again with {Authority(home).fingerprint}.")


@app.command("for-broker")
def for_broker(
    target: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write the files to.")],
    folder: ServerFolder,
) -> None:
    """Write the certificate, key and CA file for the external MQTT brokers in server.toml's `brokers`."""
    config, authority = load_config(home := Home(folder)), Authority(home)
    if not config.brokers:
        raise JetfleetError("server.toml names no outside broker.", 'Add brokers = ["HOST:8883"].')
    target.mkdir(0o700, parents=True, exist_ok=True)
    authority.issue_files(target / "broker", "jetfleet broker", {endpoint.host for endpoint in config.endpoints})
    (target / "ca.crt").write_text(authority.all_certificates)
    _log(home, "A certificate for the broker, made on the server")
    say(f"Wrote broker.crt, broker.key and ca.crt in {target}.")


def _devices_behind(home: Home) -> list[str]:
    with needing_server_extra():
        from jetfleet_server.devices.trust import devices_behind
        from jetfleet_server.store.opening import open_database

    config = load_config(home)
    with closing(open_database(home, config)) as database, database.read() as session:
        return devices_behind(session, Authority(home), config)


def _log(home: Home, action: str) -> None:
    with needing_server_extra():
        from jetfleet_server.store.opening import open_database
        from jetfleet_server.store.tables.auth import AuditEntry

    with closing(open_database(home, load_config(home))) as database, database.write() as session:
        session.add(AuditEntry.on_the_server(action))
