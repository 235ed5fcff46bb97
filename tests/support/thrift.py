"""Importing this spares a process work that no test looks at. The tests and the ranks' fork server both do."""

import gc

import torch._dynamo.guards

# Dynamo flushes the processor's caches after each compilation, to time the guards for a log line.
torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0

# What has been imported so far stays, so collections need not walk it, nor forked ranks copy its pages.
gc.freeze()
gc.set_threshold(20_000)
