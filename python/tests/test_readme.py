import re
from pathlib import Path


def test_the_examples_run_in_order(tmp_path, monkeypatch):
    text = (Path(__file__).parents[1] / "README.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples), {})
    assert {"customers.ring", "api.crt"} <= {path.name for path in tmp_path.iterdir()}
