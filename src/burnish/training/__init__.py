"""Training, for any model and any loss. Nothing here knows a task.

Read `state.py` first: it has the state of a run, and the `Job` that a task implements. `loop.py` asks the job for each
step's updates, and `step.py` makes them. The loop writes a run folder (`folder.py`), which holds checkpoints
(`checkpoints.py`) and logs (`logs.py`). `signals.py` decides when SIGINT and SIGTERM take effect.
`trackers/` passes the log on to Weights & Biases, MLflow and Trackio.
"""
