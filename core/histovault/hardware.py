"""What this machine offers. Asking for cores and GPUs imports no torch."""

import os
import shutil
import subprocess


def core_count() -> int:
    """The cores that this process may use, which a container or a scheduler may limit."""
    from dask.system import cpu_count

    return cpu_count()


def gpu_ids() -> list[str]:
    """A value of `CUDA_VISIBLE_DEVICES` for each GPU that this process may use."""
    if not shutil.which("nvidia-smi"):
        return []
    listed = subprocess.run(
        ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"],
        capture_output=True,
        text=True,
        check=False,
    )
    present = listed.stdout.split() if listed.returncode == 0 else []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not present:
        return present
    return [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1")]


def cpu_has(*features: str) -> bool:
    """Whether the processor has any of these features, by torch's names."""
    import torch

    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in features)


def cpu_has_bfloat16() -> bool:
    """Whether bfloat16 runs in hardware. Emulated, it is slower than float32."""
    return cpu_has("avx512_bf16", "amx_bf16", "bf16")
