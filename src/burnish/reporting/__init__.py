"""The report: one self-contained HTML page about one run or several. Nothing here imports JAX.

`runs.py` reads the run folders, `summary.py`, `verdict.py` and `charts.py` work out what to show, and `page.py` fills
the template.
"""

from burnish.reporting.page import is_report, write_report

__all__ = ["is_report", "write_report"]
