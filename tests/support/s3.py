"""A real S3 server, SeaweedFS, with authentication on and every port on loopback."""

import json
import os
import signal
import socket
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from cotenant.stack.cache import conda_environment
from cotenant.stack.processes import Daemon

BUCKET = "power-models"
ACCESS_KEY, SECRET_KEY = "WRITERACCESSKEY", "not-a-real-secret-key"
READER_KEY = "READERACCESSKEY"
_RIGHTS = {"ADMINACCESSKEY": ["Admin"], ACCESS_KEY: ["Write"], READER_KEY: ["Read", "List"]}
# boto3 must not look for credentials anywhere else, nor use a proxy.
_NO_AWS_LOOKUPS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "no_proxy": "127.0.0.1,localhost",
}


class RealS3:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        # This connection's key may only write.
        self.connection = {
            "conn_type": "aws",
            "login": ACCESS_KEY,
            "password": SECRET_KEY,
            "extra": json.dumps({"endpoint_url": self.url}),
        }
        config = Config(retries={"total_max_attempts": 1}, s3={"addressing_style": "path"})
        session = boto3.Session("ADMINACCESSKEY", SECRET_KEY, region_name="us-east-1")
        self.admin = session.client("s3", endpoint_url=self.url, config=config)

    def files(self, prefix=""):
        listed = self.admin.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", [])
        return {
            each["Key"]: self.admin.get_object(Bucket=BUCKET, Key=each["Key"])["Body"].read()
            for each in listed
        }

    def has_its_bucket(self):
        """Try to create the bucket, and tell whether it accepts a write."""
        with suppress(BotoCoreError, ClientError):
            self.admin.create_bucket(Bucket=BUCKET)
        with suppress(BotoCoreError, ClientError):
            return self.admin.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")


def _free_ports(count):
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def real_s3(folder):
    weed = conda_environment("seaweedfs", ["seaweedfs=4.18"]) / "bin" / "weed"
    (folder / "data").mkdir(parents=True)
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET_KEY}], "actions": may}
        for key, may in _RIGHTS.items()
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    parts = ("master", "volume", "filer", "s3")
    names = [f"{part}.{port}" for part in parts for port in ("port", "port.grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    options = ports | {
        "dir": folder / "data",
        **dict.fromkeys(("ip", "ip.bind", "s3.ip.bind", "metricsIp"), "127.0.0.1"),
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 16,
        "master.electionTimeout": "200ms",
        "volume.minFreeSpace": "0",
        "volume.max": 30,
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.iam": "false",
        "s3.port.iceberg": 0,
    }
    daemon = Daemon("seaweedfs", folder)
    with patch.dict(os.environ, _NO_AWS_LOOKUPS):
        daemon.start([weed, "server", *(f"-{k}={v}" for k, v in options.items())], env={})
        try:
            server = RealS3(ports["s3.port"])
            daemon.wait_until(server.has_its_bucket, 120)
            yield server
        finally:
            daemon.stop(signal.SIGKILL)
            for port in ports.values():
                for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    left.unlink()
