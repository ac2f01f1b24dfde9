import os
import platform
import subprocess
import sys

import pytest

FAULTS_OF_A_SECOND_BUFFER = """
import resource
from unihead_models.cli.allocator import keep_freed_memory
keep_freed_memory()
bytearray(64 << 20)
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
bytearray(64 << 20)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
@pytest.mark.parametrize(("tuning", "is_kept"), [({}, True), ({"MALLOC_ARENA_MAX": "2"}, False)])
def test_freed_memory_is_kept_unless_the_user_has_tuned_glibc(tuning, is_kept):
    untuned = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    command = [sys.executable, "-c", FAULTS_OF_A_SECOND_BUFFER]
    faults = int(subprocess.check_output(command, env=untuned | tuning))
    assert (faults < 16) == is_kept  # Even huge pages would take 32.
