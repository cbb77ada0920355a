"""Print pip constraints that hold the dependencies, with those of plots and estimators, at their floors."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in project["dependencies"] + extras["plot"] + extras["sklearn"]:
    name, floor = requirement.split(">=")
    print(f"{name}=={floor}")
