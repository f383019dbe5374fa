"""import-linter checks only the doors that it is told of."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def test_every_private_package_has_a_contract_for_its_door():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    guarded = {name.rstrip(".*") for contract in contracts for name in contract.get("protected_modules", [])}
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("relent/_*/**/*.py")}
    assert packages - guarded == set()
