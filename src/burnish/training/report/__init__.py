"""One self-contained page about one run or several."""

from burnish.training.report.page import write_report

__all__ = ["write_report"]
