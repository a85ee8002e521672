"""Tar shards for tests."""

import io
import tarfile


def tar(members, format=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            data = data.encode() if isinstance(data, str) else data
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def header_offset(data, name):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return archive.getmember(name).offset
