"""Python runs this in every process that a test starts, so the judge sees those files too."""

import contextlib

# A process of another environment has no portackpt, and so writes no checkpoints.
with contextlib.suppress(ImportError):
    from support import spool

    spool.install()
