"""Each Python sample of the manual prints what the block after it shows, and passes the type checker."""

import re
import subprocess
import sys

import pytest
from support import ROOT, run_python

SAMPLE = re.compile(r"```python\n(.*?)```\n\n```text\n(.*?)```", re.DOTALL)
PAGES = [(ROOT / page).read_text() for page in ["README.md", "docs/python.md"]]
SAMPLES = [sample for page in PAGES for sample in SAMPLE.findall(page)]


@pytest.mark.parametrize("number", range(sum(page.count("```python") for page in PAGES)))
def test_a_sample_prints_what_is_shown(number, tmp_path):
    source, output = SAMPLES[number]
    assert run_python(source, cwd=tmp_path) == output


def test_the_samples_fit_the_stubs(tmp_path):
    assert SAMPLES
    for number, (source, _) in enumerate(SAMPLES):
        (tmp_path / f"sample_{number}.py").write_text(source)
    subprocess.run([sys.executable, "-m", "mypy", "--strict", "."], check=True, cwd=tmp_path)
