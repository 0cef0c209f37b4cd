"""PostgreSQL, SeaweedFS, RabbitMQ and HAProxy on free loopback ports, for as long as a test needs them."""

import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from string import Template

import boto3
import botocore.exceptions
import psutil
import psycopg

from tests.support.fleet import wait_for
from tests.support.needs import ROOT, skip_for_want_of
from tests.support.ports import reserved_ports

EXAMPLES = ROOT / "examples/cluster"
PLACES = [ROOT / ".services/bin", *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True), "/usr/sbin"]
PATH = os.pathsep.join(map(str, [*PLACES, os.environ["PATH"]]))
S3_KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret"}
S3_VARIABLES = S3_KEYS | {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
_numbers = itertools.count(1)


def program(name):
    return shutil.which(name, path=PATH) or skip_for_want_of(f"{name}; see docs/development.md")


@contextmanager
def running(folder, name, *arguments, env=None, **options):
    with (log := folder / f"{name}-{next(_numbers)}.log").open("ab") as output:
        process = subprocess.Popen(
            [program(name), *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | {"PATH": PATH} | {key: str(value) for key, value in (env or {}).items()},
            cwd=folder,
            start_new_session=True,
            **options,
        )
    process.log = log
    try:
        yield process
    finally:
        end(process)


def end(process):
    """With its children, some of which have sessions of their own."""
    if process.poll() is None:
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def await_port(process, port):
    def listens():
        assert process.poll() is None, process.log.read_text()[-3000:]
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
            return True

    wait_for(listens, f"{process.args[0]} to listen", 240)


class Postgres:
    def __enter__(self):
        with ExitStack() as self._stack:
            self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            (self.port,) = reserved_ports(1)
            self._user = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses root
            if self._user:
                shutil.chown(self._folder, **self._user)
            command = [program("initdb"), "-D", "data", "-U", "jetfleet", "-A", "trust", "-E", "UTF8", "--no-sync"]
            subprocess.run(command, cwd=self._folder, check=True, capture_output=True, **self._user)
            self.start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        with self._stack:
            self.stop()

    def start(self):
        arguments = ("-D", "data", "-h", "127.0.0.1", "-p", self.port, "-k", "")
        self._process = self._stack.enter_context(running(self._folder, "postgres", *arguments, **self._user))

        def answers():
            with suppress(psycopg.OperationalError):
                return self.ask("SELECT 1")

        wait_for(answers, "PostgreSQL")

    def stop(self):
        """Without a checkpoint, as in a crash."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def new_database(self):
        self.ask(f"CREATE DATABASE {(name := f'fleet{next(_numbers)}')}")
        return self.url(name)

    def url(self, name):
        return f"postgresql://jetfleet@127.0.0.1:{self.port}/{name}"

    def ask(self, query, url=None):
        with psycopg.connect(url or self.url("postgres"), autocommit=True) as connection:
            cursor = connection.execute(query)
            return cursor.fetchall() if cursor.description else None


@contextmanager
def seaweed(folder):
    """Yields the settings for a bucket."""
    names = [f"{part}.port{more}" for part in ("master", "volume", "filer", "s3") for more in ("", ".grpc")]
    ports = dict(zip(names, reserved_ports(len(names)), strict=True))
    keys = dict(zip(("accessKey", "secretKey"), S3_KEYS.values(), strict=True))
    identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = ports | {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3": "true", "s3.config": "s3.json"}
    flags |= {"s3.port.iceberg": 0, "master.telemetry": "false", "master.volumeSizeLimitMB": 64, "volume.max": 32}
    flags |= {"filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock", "volume.minFreeSpace": "100MiB"}
    with running(folder, "weed", "server", *(f"-{key}={value}" for key, value in flags.items())) as process:
        await_port(process, ports["s3.port"])
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **{k.lower(): v for k, v in S3_KEYS.items()})

        def has_bucket():
            with suppress(botocore.exceptions.ClientError):
                return client.create_bucket(Bucket="fleet")

        wait_for(has_bucket, "a bucket")
        client.close()
        yield {"s3_url": "s3://fleet/models", "s3_endpoint": endpoint}


@contextmanager
def rabbits(folder, ports, server, token):
    """One cluster, with a node for each port. The folder holds their certificates."""
    shutil.copy(EXAMPLES / "definitions.json", folder)
    (folder / "plugins").write_text("[rabbitmq_mqtt,rabbitmq_auth_backend_http,rabbitmq_auth_backend_cache].")
    (epmd, *distribution), nodes = reserved_ports(1 + len(ports)), []
    joining = "cluster_formation.peer_discovery_backend = classic_config\n" + "".join(
        f"cluster_formation.classic_config.nodes.{port} = node{port}@localhost\n" for port in ports
    )
    with ExitStack() as stack:
        mapper = stack.enter_context(running(folder, "epmd", "-port", epmd, "-address", "127.0.0.1"))
        await_port(mapper, epmd)
        for port, own in zip(ports, distribution, strict=True):
            values = {"FOLDER": folder, "LISTEN": f"127.0.0.1:{port}", "SERVER": server, "TOKEN": token}
            settings = Template((EXAMPLES / "rabbitmq.conf").read_text()).safe_substitute(values) + joining
            (folder / f"{port}.conf").write_text(settings + "distribution.listener.interface = 127.0.0.1\n")
            env = {
                "HOME": folder,
                "ERL_EPMD_PORT": epmd,
                "RABBITMQ_NODENAME": f"node{port}@localhost",
                "RABBITMQ_DIST_PORT": own,
                "RABBITMQ_CONFIG_FILE": folder / f"{port}.conf",
                "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "plugins",
                "RABBITMQ_MNESIA_BASE": folder / "data",
                "RABBITMQ_LOG_BASE": folder,
                "RABBITMQ_LOGS": "-",
                "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-setcookie test -start_epmd false +sbwt none +sbwtdcpu none",
            }
            (cookie := folder / ".erlang.cookie").write_text("test")
            cookie.chmod(0o600)
            nodes.append(stack.enter_context(running(folder, "rabbitmq-server", env=env)))
        for node, port in zip(nodes, ports, strict=True):
            await_port(node, port)
        yield nodes


@contextmanager
def balancer(folder, port, first, second):
    env = {name: f"127.0.0.1:{each}" for name, each in (("LISTEN", port), ("FIRST", first), ("SECOND", second))}
    with running(folder, "haproxy", "-db", "-f", EXAMPLES / "haproxy.cfg", env=env) as process:
        await_port(process, port)
        yield


@contextmanager
def reverse_proxy(folder, port, inner):
    """HAProxy with a certificate of its own, before the server's plain HTTP."""
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=proxy"
    subprocess.run(
        [*make.split(), "-out", "proxy.pem", "-keyout", "proxy.pem.key"], cwd=folder, check=True, capture_output=True
    )
    (settings := folder / "proxy.cfg").write_text(
        f"listen dashboard\n mode http\n bind 127.0.0.1:{port} ssl crt {folder}/proxy.pem\n"
        f" http-request set-header X-Forwarded-Proto https\n server inner 127.0.0.1:{inner}\n"
    )
    with running(folder, "haproxy", "-db", "-f", settings) as process:
        await_port(process, port)
        yield
