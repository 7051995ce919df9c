"""`burnish plan`'s figure for memory beside the measured peak, on Linux. Takes the arguments of `burnish train`."""

import os
import re
import subprocess
import sys
import tempfile

burnish = [sys.executable, "-m", "burnish"]
plan = subprocess.run([*burnish, "plan", *sys.argv[1:]], check=True, stdout=subprocess.PIPE, text=True).stdout
print(plan)
with tempfile.TemporaryDirectory() as folder:
    _, status, usage = os.wait4(subprocess.Popen([*burnish, "train", *sys.argv[1:], f"out={folder}"]).pid, 0)
if status:
    sys.exit("The run failed.")
planned, measured = float(re.findall(r"Peak memory: ([\d.]+)", plan)[0]), usage.ru_maxrss / 2**20
print(f"planned {planned:.2f} GiB, measured {measured:.2f} GiB: {planned / measured - 1:+.0%}")
