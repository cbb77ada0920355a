"""Run the notebooks in place, so that a reader sees their results without running them."""

import re
import sys
from pathlib import Path

import nbclient
import nbformat

# A warning begins with the path of a temporary file, and ends with the line that caused it.
_WARNING = re.compile(r"^\S+:\d+: (\w*Warning: .*\n).*\n", re.MULTILINE)


def run(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    nbclient.execute(notebook, cwd=path.parent, record_timing=False, coalesce_streams=True)
    notebook.metadata = {"kernelspec": notebook.metadata["kernelspec"]}
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        # Progress bars tell of this machine's speed alone.
        for output in (output for output in cell.outputs if output.get("name") == "stderr"):
            output.text = "".join(_WARNING.findall(output.text.replace("\r", "\n")))
        cell.outputs = [output for output in cell.outputs if output.get("text") != ""]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb")):
        run(Path(name))
