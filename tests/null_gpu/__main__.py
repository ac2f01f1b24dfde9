"""Runs Python on the null GPU. All that follows these options goes to Python."""

import argparse
import os
import sys
from itertools import takewhile

from tests.null_gpu import CAPABILITIES, build, environment

parser = argparse.ArgumentParser(prog="python -m tests.null_gpu", description=__doc__)
parser.add_argument("--capability", type=int, choices=[*CAPABILITIES, 100], default=90)
parser.add_argument("--values", action="store_true", help="also compute each operator on the CPU")
own = list(takewhile(lambda word: word.startswith("--") or word.isdigit(), sys.argv[1:]))
options = parser.parse_args(own)
if reason := build.why_unbuildable():
    parser.error(reason)
command = [sys.executable, *sys.argv[1 + len(own) :]]
os.execve(sys.executable, command, environment(options.capability, options.values))
