import re
import runpy
from pathlib import Path


def test_the_examples_run_in_order(tmp_path, monkeypatch):
    text = (Path(__file__).parents[1] / "README.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path("examples.py").write_text("\n".join(examples))
    runpy.run_path("examples.py")
    assert {"customers.ring", "api.crt"} <= {path.name for path in tmp_path.iterdir()}
