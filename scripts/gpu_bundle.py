"""Packs the wheels that `gpu_check.py` needs on a GPU host with no network, into .gpu-bundle."""

from gpu_host import bundle

if __name__ == "__main__":
    bundle.pack()
    print(f"The checkout and {bundle.BUNDLE.name} take {bundle.check_size(bundle.travelling_files())}")
