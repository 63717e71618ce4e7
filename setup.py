"""Maps the packages to their folders; all other metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# kernels/ is not a package itself, because another project owns the import name `kernels`.
KERNELS = ["pmt_kernels", "pmt_triton"]

setup(
    packages=[*find_packages(include=["pmt", "pmt.*"]), *KERNELS],
    package_dir={"pmt": "pmt", **{name: f"kernels/{name}" for name in KERNELS}},
    package_data={name: ["py.typed"] for name in ["pmt", *KERNELS]},
)
