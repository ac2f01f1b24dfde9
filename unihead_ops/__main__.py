"""`python -m unihead_ops`: checks each operator's kernels against eager PyTorch, and times both.

`python -m unihead_ops run SCRIPT …` runs a script after `unihead_ops.install()`.
"""

import sys

from unihead_ops._measure.self_check import main
from unihead_ops.compat import _run

if __name__ == "__main__":
    if sys.argv[1:2] == ["run"]:
        _run.main(sys.argv[2:])
    else:
        sys.exit(main())
