"""Maps the two packages to their folders; all other metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# kernels/ is not a package itself, because another project owns the import name `kernels`.
setup(
    packages=[*find_packages(include=["pmt", "pmt.*"]), "pmt_kernels"],
    package_dir={"pmt": "pmt", "pmt_kernels": "kernels/pmt_kernels"},
    package_data={"pmt": ["py.typed"], "pmt_kernels": ["py.typed"]},
)
