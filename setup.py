from setuptools import find_packages, setup

# configs/ stands at the top of the repository, where people look for it, and is installed inside the package.
setup(
    packages=[*find_packages(include=["trainer_fsdp_fix*"]), "trainer_fsdp_fix.configs"],
    package_dir={"trainer_fsdp_fix": "trainer_fsdp_fix", "trainer_fsdp_fix.configs": "configs"},
)
