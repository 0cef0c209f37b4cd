"""Installs the client alone: `pip install agent/jetfleet_client`. JetPack 4's pip knows no pyproject.toml."""

from setuptools import setup

setup(
    name="jetfleet-client",
    version="0.2.0",
    description="Run the models that jetfleet serves on this device.",
    packages=["jetfleet_client", "jetfleet_client.vision"],
    package_dir={"jetfleet_client": "."},
    python_requires=">=3.6",
    install_requires=["numpy"],
)
