"""A real S3 server on loopback. Run as a script, this is the fstep command with leases and retries that are short."""

import logging
import os
import sys
import uuid
from pathlib import Path

from fstep.run import uploads
from fstep.storage import lease

SHORT_WAITS = ((lease, "RENEW_SECONDS", 0.2), (lease, "EXPIRY_SECONDS", 1.5), (uploads, "RETRY_SECONDS", 0.1))


class Server:
    """It keeps its objects while it is away."""

    def __init__(self):
        import boto3

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.port = 0
        self.come_back()
        endpoint = f"http://127.0.0.1:{self.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "FSSPEC_S3_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "made-up-id",
            "AWS_SECRET_ACCESS_KEY": "made-up-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }
        self.client = boto3.client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="other", aws_secret_access_key="other"
        )

    def come_back(self):
        from moto.server import ThreadedMotoServer

        self._server = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self._server.start()
        self.port = self._server.get_host_and_port()[1]

    def go_away(self):
        self._server.stop()


class Bucket:
    """A new bucket, as another client than fstep's sees it."""

    def __init__(self, server):
        self.client = server.client
        self.name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.url = f"s3://{self.name}"
        self.client.create_bucket(Bucket=self.name)

    def names(self, prefix=""):
        listing = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix)
        return [entry["Key"].removeprefix(prefix) for entry in listing.get("Contents", [])]

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def remove(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def steps(self, run="run"):
        """Those of the checkpoints whose checksums have arrived."""
        return [int(key[:6]) for key in self.names(f"{run}/checkpoints/step-") if key.endswith("SHA256SUMS")]

    def download(self, run, folder):
        for key in self.names(f"{run}/"):
            Path(folder, key).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, key).write_bytes(self.read(f"{run}/{key}"))
        return Path(folder)


if __name__ == "__main__":
    from fstep.cli.main import main

    for wait in SHORT_WAITS:
        setattr(*wait)
    sys.exit(main())
