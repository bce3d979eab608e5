"""Incremental source builds of large ML frameworks, as doit tasks."""

import atexit
import gc

# A run allocates many large containers and few cycles. Collection would take 20% of a short run.
gc.set_threshold(200_000)
atexit.register(gc.freeze)

from doit_mlbuild.frontend.plugin.loader import DOIT_CONFIG, task_mlbuild  # noqa: E402

__all__ = ["DOIT_CONFIG", "task_mlbuild"]
