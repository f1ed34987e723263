"""Plays nvidia-cuda-mps-control, in versions 2 and 3.

A daemon lives as long as its process does. In place of its sockets it leaves files named
`control`, which a client must really be able to read under its pipe folder.
"""

import argparse
import contextlib
import re
import tomllib
import uuid
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.gpu import hardware
from tests.gpu.caller import Caller
from tests.gpu.hardware import SMS, SMS_PER_CHUNK, MpsLimits, RefusedError, mebibytes

_LIMIT_KEYS = {"active_thread_percentage", "pinned_memory_limit", "client_priority"}


class CommandError(Exception):
    pass


@dataclass(eq=False)
class Server:
    name: str
    devices: tuple[str, ...]
    is_running: bool
    partitions: dict[str, tuple[str, int]] = field(default_factory=dict)  # Name and chunks, by ID.


@dataclass(eq=False)
class Namespace:
    daemon: "Daemon"
    server: Server
    name: str
    limits: MpsLimits
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(eq=False)
class Daemon:
    caller: Caller
    version: int
    multiuser: bool
    # Read at the start, since the caller exits once it has forked the daemon.
    pid_namespace: Path | None
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    namespaces: list[Namespace] = field(default_factory=list)

    @property
    def servers(self):
        return {each.server.name: each.server for each in self.namespaces}


class MpsControl:
    def __init__(self, driver):
        self._driver = driver
        self.daemons = []

    def run(self, caller, uuids, typed):
        """Run one call of the control program, and return its output."""
        options, words = _parser().parse_known_args(caller.words[1:])
        if options.daemon:
            return self._start(caller, caller.cuda_devices(uuids), options)
        daemon = self._daemon_of(caller)
        if daemon is None:
            raise CommandError("Cannot find MPS control daemon process")
        if typed == "quit" if daemon.version == 2 else options.quit:
            _log(caller, "control.log", "Exit with status 0")
            self.forget(daemon.caller)
            daemon.caller.hang_up()
            return ""
        return self._answer_v2(daemon, typed) if daemon.version == 2 else self._v3(daemon, words)

    def forget(self, caller):
        self.daemons = [each for each in self.daemons if each.caller is not caller]

    def namespace_of(self, caller):
        token = _token(caller)
        found = (each for daemon in self.daemons for each in daemon.namespaces)
        return next((each for each in found if each.token == token), None)

    def admit(self, caller, namespace, gpu):
        """Return a new client's limits, or raise RefusedError as the real server would refuse."""
        daemon, server = namespace.daemon, namespace.server
        if self._pid_seen_by(daemon, caller) is None:
            reason = "The MPS server cannot start, since its daemon's pod lacks hostPID"
            raise RefusedError(reason, hardware.MPS_CONNECTION_FAILED)
        if gpu not in server.devices:
            raise RefusedError(f"The MPS server does not own {gpu}")
        if not daemon.multiuser:
            if daemon.caller.uid != caller.uid and (daemon.version == 3 or daemon.caller.uid):
                raise RefusedError("The MPS daemon is another user's", hardware.NOT_PERMITTED)
            if any(each.caller.uid != caller.uid for each in self._clients(daemon)):
                reason = "The MPS server is serving another user"
                raise RefusedError(reason, hardware.MPS_SERVER_NOT_READY)
        server.is_running = True
        if not server.partitions:
            return namespace.limits
        partition = server.partitions.get(caller.env.get("CUDA_MPS_SM_PARTITION"))
        if not partition:
            reason = "CUDA_MPS_SM_PARTITION names none of the server's partitions"
            raise RefusedError(reason, hardware.DEVICE_UNAVAILABLE)
        return replace(namespace.limits, partition_sms=partition[1] * SMS_PER_CHUNK)

    def _pid_seen_by(self, daemon, caller):
        """Return a client's PID in the daemon's PID namespace, or None if it has none there."""
        if self._driver.shares_node_pids(daemon.caller):
            return self._driver.node_pid(caller)
        if daemon.pid_namespace and daemon.pid_namespace == _pid_namespace(caller):
            return caller.pids[-1]
        return None

    def _daemon_of(self, caller):
        token = _token(caller)
        return next((each for each in self.daemons if each.token == token), None)

    def _start(self, caller, devices, options):
        if self._daemon_of(caller):
            raise CommandError("An instance of this daemon is already running")
        daemon = Daemon(caller, options.protocol, options.multiuser, _pid_namespace(caller))
        _log(caller, "control.log", "Starting control daemon")
        if daemon.version == 2:
            server = Server("legacy", devices, is_running=False)
            daemon.namespaces = [Namespace(daemon, server, "default", MpsLimits(), daemon.token)]
        elif options.apply:
            try:
                _apply(daemon, devices, tomllib.loads(caller.path(options.apply).read_text()))
            except ValueError as error:
                # The daemon exits, after the command has succeeded.
                _log(caller, "control.log", str(error))
                return ""
        _leave_token(_pipe_dir(caller), daemon.token)
        self.daemons.append(daemon)
        return ""

    def _clients(self, daemon):
        return [
            each
            for each in self._driver.processes
            if each.has_context and each.mps_namespace in daemon.namespaces
        ]

    def _answer_v2(self, daemon, typed):
        running = [self._driver.mps_server_pid] * daemon.servers["legacy"].is_running
        match typed.split():
            case ["get_server_list"]:
                pids = running
            case ["get_client_list", server] if [server] == list(map(str, running)):
                pids = [self._pid_seen_by(daemon, each.caller) for each in self._clients(daemon)]
            case ["terminate_client", server, pid] if [server] == list(map(str, running)):
                return f"{self._terminate(daemon, pid)}\n"
            case _:
                return "Invalid command\n"
        return "".join(f"{pid}\n" for pid in pids)

    def _terminate(self, daemon, pid):
        for each in self._clients(daemon):
            if str(self._pid_seen_by(daemon, each.caller)) == pid:
                each.error = hardware.MPS_CLIENT_TERMINATED
                return 0
        return hardware.INVALID_VALUE

    def _v3(self, daemon, words):
        flags = dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))
        if "server" in flags and flags["server"] not in daemon.servers:
            raise CommandError(f"Server '{flags['server']}' not found")
        match [word for word in words if not word.startswith("--")]:
            case ["server", "list"]:
                rows = _server_rows(daemon, self._driver.mps_server_pid)
            case ["namespace", "list"]:
                rows = _namespace_rows(daemon, flags.get("server"))
            case ["client", "list"]:
                rows = self._client_rows(daemon)
            case ["client", "terminate", pid]:
                return f"{self._terminate(daemon, pid)}\n"
            case ["sm-partition", "list"]:
                rows = _partition_rows(daemon)
            case ["sm-partition", "create", name] if {"server", "device", "chunks"} <= set(flags):
                return _create_partition(daemon.servers[flags["server"]], name, flags)
            case _:
                raise CommandError("Unknown command")
        separator = "," if flags.get("format") == "csv" else "  "
        return "".join(separator.join(map(str, row)) + "\n" for row in rows)

    def _client_rows(self, daemon):
        yield "PID", "SERVER", "DEVICE", "NAMESPACE", "COMMAND"
        for each in self._clients(daemon):
            namespace, pid = each.mps_namespace, self._pid_seen_by(daemon, each.caller)
            yield pid, namespace.server.name, 0, namespace.name, " ".join(each.caller.words)


def _parser():
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag in ("daemon", "multiuser", "quit"):
        parser.add_argument(f"-{flag[0]}", f"--{flag}", action="store_true")
    parser.add_argument("-p", "--protocol", type=int, default=2)
    parser.add_argument("-a", "--apply")
    return parser


def _apply(daemon, devices, settings):
    if settings.get("schema_version") != "1.0":
        raise ValueError("Unsupported schema_version")
    for name, table in settings.get("servers", {}).items():
        allowed = table.pop("allowed_devices", ",".join(devices))
        if not isinstance(allowed, str):
            raise ValueError("Invalid server parameters")
        server = Server(name, hardware.select_devices(allowed, devices), is_running=True)
        tables = table.pop("namespaces", {}) | {"default": table}
        namespaces = [_namespace(daemon, server, *each) for each in tables.items()]
        if len(server.devices) < len(allowed.split(",")):
            _log(daemon.caller, f"{name}/server.log", "no CUDA-capable device is detected")
            continue
        daemon.namespaces += namespaces
        folder = _pipe_dir(daemon.caller) / name
        _leave_token(folder, namespaces[-1].token)
        for each in namespaces:
            _leave_token(folder / each.name, each.token)


def _namespace(daemon, server, name, table):
    if set(table) - _LIMIT_KEYS or not re.fullmatch("[a-z0-9_]+", server.name + name):
        raise ValueError("Invalid namespace parameters")
    size = table.get("pinned_memory_limit")
    limits = MpsLimits(float(table.get("active_thread_percentage", 100)), size and mebibytes(size))
    if not 1 <= limits.thread_pct <= 100:
        raise ValueError("Invalid namespace parameters")
    return Namespace(daemon, server, name, limits)


def _create_partition(server, name, flags):
    device, chunks = flags["device"], int(flags["chunks"])
    if device not in server.devices:
        raise CommandError(f"Device '{device}' not found")
    if not 0 < chunks <= _free_chunks(server):
        raise CommandError("Not enough free chunks")
    identifier = f"{device}/{uuid.uuid4().hex}"
    server.partitions[identifier] = name, chunks
    return (
        f"SM partition '{name}' created on device {device} (sm-count={chunks * SMS_PER_CHUNK})\n"
        f"CUDA_MPS_SM_PARTITION={identifier}\n"
    )


def _free_chunks(server):
    return SMS // SMS_PER_CHUNK - sum(chunks for _, chunks in server.partitions.values())


def _server_rows(daemon, pid):
    yield "NAME", "UID", "PID", "STATUS", "PIPE DIRECTORY", "ALLOWED DEVICES", "CONTEXT IDS"
    for name, server in daemon.servers.items():
        folder = f"{_pipe_name(daemon.caller)}/{name}"
        yield name, daemon.caller.uid, pid, "Ready", folder, " ".join(server.devices), "-"


def _namespace_rows(daemon, server):
    limits = "PINNED MEMORY LIMIT", "ACTIVE THREAD PERCENTAGE", "CLIENT PRIORITY"
    yield "NAME", "SERVER", "SERVER STATUS", *limits, "PIPE DIRECTORY"
    for each in daemon.namespaces:
        if server in (None, each.server.name):
            size = f"{each.limits.memory_mib}M" if each.limits.memory_mib else "unlimited"
            folder = f"{_pipe_name(daemon.caller)}/{each.server.name}/{each.name}"
            percentage = f"{each.limits.thread_pct:.2f}"
            yield each.name, each.server.name, "Ready", size, percentage, 0, folder


def _partition_rows(daemon):
    sizes = "CHUNKS", "SM COUNT", "INCLUDE REMAINDER"
    yield "SERVER", "DEVICE", "NAME", *sizes, "STATUS", "VISIBLE UUID"
    for server in daemon.servers.values():
        for identifier, (name, chunks) in server.partitions.items():
            device, visible = identifier.split("/")
            sizes = chunks, chunks * SMS_PER_CHUNK, "false"
            yield server.name, device, name, *sizes, "created", visible
        if free := _free_chunks(server):
            sizes = free, free * SMS_PER_CHUNK, "-"
            yield server.name, server.devices[0], "-", *sizes, "unallocated", "-"


def _pid_namespace(caller):
    with contextlib.suppress(OSError):  # It has ended.
        return Path(f"/proc/{caller.pids[0]}/ns/pid").readlink()
    return None


def _pipe_name(caller):
    return caller.env.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")


def _pipe_dir(caller):
    return caller.path(_pipe_name(caller))


def _token(caller):
    try:
        return (_pipe_dir(caller) / "control").read_text()
    except OSError:
        return None


def _leave_token(folder, token):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "control").write_text(token)


def _log(caller, name, line):
    if folder := caller.env.get("CUDA_MPS_LOG_DIRECTORY"):
        path = caller.path(Path(folder, name))
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as log:
            print(line, file=log)
