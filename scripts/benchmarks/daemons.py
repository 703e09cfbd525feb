"""Real daemons under a steady load. Each listens on a socket in a folder, with no network."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

from harness import PRIVATE_NETWORK, Running, output_of, wait_until

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
AS_NOBODY = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
POSTGRES = max(Path("/usr/lib/postgresql").glob("*/bin"), default=Path("/nowhere"))
HTTP_LOAD = """
import socket, sys
while True:
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(sys.argv[1])
        client.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
        while client.recv(65536):
            pass
"""
MEMCACHED_LOAD = """
import random, socket, sys
client = socket.socket(socket.AF_UNIX)
client.connect(sys.argv[1])
while True:
    key, size = random.randrange(10**6), random.randrange(100, 2000)
    client.sendall(b"set k%d 0 0 %d\\r\\n%s\\r\\n" % (key, size, b"v" * size))
    client.recv(65536)
"""
APPLICATION = """
import json
def application(environ, start_response):
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps([{"id": n, "name": str(n)} for n in range(100)]).encode()]
"""
NGINX = """
daemon off; worker_processes 2; pid {0}/pid; error_log {0}/log; events {{}}
http {{ access_log off; gzip on; server {{ listen unix:{0}/socket; root {0}; }} }}
"""


@contextlib.contextmanager
def loaded(server, socket, load, prepare=()):
    with Running([*PRIVATE_NETWORK, *server], **QUIET) as daemon:
        wait_until(socket.exists, 60)
        for command in prepare:
            wait_until(lambda: output_of(*command).returncode == 0, 60)  # noqa: B023
        with Running(load, **QUIET) as client:
            yield daemon.pid
            assert client.process.poll() is None, "the load has ended"


def redis(folder):
    server, socket = (
        shutil.copy(shutil.which("redis-check-rdb"), folder / "redis-server"),
        folder / "socket",
    )
    full = ("--maxmemory", "32mb", "--maxmemory-policy", "allkeys-lru")
    load = ("-l", "-t", "set,get", "-r", 10**7, "-d", 300, "-n", 100_000, "-c", 8)
    command = (server, "--port", 0, "--unixsocket", socket, "--save", "", "--dir", folder, *full)
    return loaded(command, socket, ("redis-benchmark", "-s", socket, *load))


def memcached(folder):
    socket = folder / "socket"
    server = ("memcached", "-u", "nobody", "-m", 32, "-s", socket)
    return loaded(server, socket, (sys.executable, "-c", MEMCACHED_LOAD, socket))


def nginx(folder):
    (folder / "index.html").write_text("<p>text</p>" * 1000)
    (folder / "conf").write_text(NGINX.format(folder))
    socket, server = folder / "socket", ("nginx", "-e", folder / "log", "-c", folder / "conf")
    return loaded(server, socket, (sys.executable, "-c", HTTP_LOAD, socket))


def gunicorn(folder):
    (folder / "site_app.py").write_text(APPLICATION)
    socket = folder / "socket"
    server = ("gunicorn", "-w", 2, "--chdir", folder, "-b", f"unix:{socket}", "site_app")
    return loaded(server, socket, (sys.executable, "-c", HTTP_LOAD, socket))


def postgres(folder):
    data = folder / "data"
    output_of(*AS_NOBODY, POSTGRES / "initdb", "-U", "bench", data, cwd=folder, check=True)
    server = (*AS_NOBODY, POSTGRES / "postgres", "-D", data, "-k", folder, "-h", "")
    bench = (POSTGRES / "pgbench", "-h", folder, "-U", "bench")
    prepare, load = (*bench, "-i", "-s", 5, "postgres"), (*bench, "-c", 3, "-T", 10**6, "postgres")
    return loaded(server, folder / ".s.PGSQL.5432", load, [prepare])


def mariadb(folder):
    socket, data = folder / "socket", ("--no-defaults", f"--datadir={folder}/data", "--user=nobody")
    output_of("mariadb-install-db", *data, "--auth-root-authentication-method=normal", check=True)
    client = ("--no-defaults", "-u", "root", "-S", socket)
    table = (
        "create table t (id int primary key, v text); insert t select seq, '' from seq_1_to_5000"
    )
    work = (
        "set @k = 1 + floor(rand() * 5000);update t set v = md5(rand()) where id = @k;"
        "select * from t where id between @k and @k + 50 order by v;"
    )
    load = ("sh", "-c", 'yes "$0" | "$@"', work, "mariadb", *client, "test")
    server = ("mariadbd", *data, f"--socket={socket}", "--skip-networking")
    return loaded(
        server,
        socket,
        load,
        [("mariadb", *client, "-e", table, "test")],
    )


# By the program that each needs.
DAEMONS = {
    "redis-check-rdb": redis,
    "memcached": memcached,
    "nginx": nginx,
    POSTGRES / "postgres": postgres,
    "mariadbd": mariadb,
    "gunicorn": gunicorn,
}
