"""One file a task: columns to examples, loss, metrics and prediction."""
