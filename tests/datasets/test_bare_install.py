"""A stock PyTorch image lacks the packages that only shards need."""

import sys

from runs_for_tests import finish, launch

CODE = """
import sys
sys.modules.update(dict.fromkeys(["crc32c", "tfrecord", "webdataset"]))
import headrace
print(headrace.check(sys.argv[1], audit=False)["splits"]["train"]["samples"])
"""


def test_folders_are_read_without_them(photos):
    assert finish(launch([sys.executable, "-c", CODE, photos]))[0] == "48\n"
