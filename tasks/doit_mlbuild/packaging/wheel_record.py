"""Parse and format a wheel's RECORD file, whose CSV rows are each file's path, hash and size."""

import base64
import csv
import io
from collections.abc import Iterable


def parse_rows(content: bytes) -> dict[str, list[str]]:
    return {row[0]: row for row in csv.reader(content.decode().splitlines()) if row}


def encode_hash(sha256: str) -> str:
    return "sha256=" + base64.urlsafe_b64encode(bytes.fromhex(sha256)).decode().rstrip("=")


def format_rows(rows: Iterable[list[str]]) -> bytes:
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n").writerows(rows)
    return stream.getvalue().encode()
