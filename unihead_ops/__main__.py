"""`python -m unihead_ops`: checks each operator's kernels against eager PyTorch, and times both."""

import sys

from unihead_ops._measure.self_check import main

if __name__ == "__main__":
    sys.exit(main())
