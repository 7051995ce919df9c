"""Sends a run's settings and metrics to the experiment trackers that `train.trackers` names.

`tracking.py` is what the lifecycle calls. Each tracker's library runs in a process of its own, which `sender.py` feeds
and `worker.py` is. `table.py` lists the trackers, and each has a file that speaks to its library.
"""
