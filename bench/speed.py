"""Prints slideaug's speed beside that of its peers, as one Markdown table for each benchmark."""

import importlib
import time
import traceback

import torch

from bench.table import COMPARISON_HEADER, print_comparison
from bench.timing import ProgramRunner, create_argument_parser

# Each module of this package defines run_benchmark. They are imported on demand, because a GPU host
# need not have the CPU's peers.
TITLE_BY_MODULE = {
    "training_step": "The cost to a training step",
    "rows": "Bags, through Engine",
    "histaug": "Imported HistAug models, through Engine",
    "transport": "Bags, through a server",
    "tile_batches": "Batches of tiles",
    "views": "Views, through Engine on one core",
    "styles": "Full AdaIN",
    "encoders": "extract",
    "start_up": "Start-up",
    "gpu_memory": "GPU memory",
    "larger_models": "Larger models, which do different work",
}
GPU_MODULES = [
    "training_step",
    "rows",
    "histaug",
    "transport",
    "tile_batches",
    "encoders",
    "gpu_memory",
]
CPU_MODULES = [name for name in TITLE_BY_MODULE if name != "gpu_memory"]


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=TITLE_BY_MODULE)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    runner = ProgramRunner(args.program, args.device, args.threads, args.seconds, args.data)
    device_name = torch.cuda.get_device_name(args.device) if runner.is_gpu else "CPU"
    print(f"{device_name}, {args.threads} threads, PyTorch {torch.__version__}")

    failed_names = []
    for name in args.only or (GPU_MODULES if runner.is_gpu else CPU_MODULES):
        print(f"\n### {TITLE_BY_MODULE[name]}\n\n{COMPARISON_HEADER}", flush=True)
        start_time = time.perf_counter()
        try:
            for comparison in importlib.import_module(f"bench.{name}").run_benchmark(runner):
                print_comparison(comparison)
        except Exception:  # The other tables are still worth having.
            traceback.print_exc()
            failed_names.append(name)
        print(f"\nMeasured in {time.perf_counter() - start_time:.0f} s.", flush=True)
    if failed_names:
        raise SystemExit(f"these benchmarks failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
