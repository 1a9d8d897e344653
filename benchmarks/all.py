"""Runs each benchmark in a process of its own, and prints one table. Arguments choose some by name."""

import subprocess
import sys
from pathlib import Path

flags = [argument for argument in sys.argv[1:] if argument.startswith("-")]
names = [argument for argument in sys.argv[1:] if argument not in flags]
print("| Work | histovault | Peer or baseline | Ratio |\n|---|---|---|---|", flush=True)
failed = [
    script.name
    for script in sorted(Path(__file__).parent.glob("bench_*.py"))
    if not names or script.stem.removeprefix("bench_") in names
    if subprocess.run([sys.executable, script, *flags], check=False).returncode
]
sys.exit(f"These benchmarks failed: {', '.join(failed)}" if failed else 0)
