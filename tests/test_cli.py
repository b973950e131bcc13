import runpy
from pathlib import Path

import pytest

from bayes_sens._cli import main

MODELS = sorted((Path(__file__).parents[1] / "models").glob("*.py"))


@pytest.mark.parametrize(
    ("arguments", "figure", "expected"),
    [([], "plebiscite.png", "0.6938"), (["passive-smoking"], "passive-smoking.png", "1.23")],
)
def test_demo(arguments, figure, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["demo", *arguments])
    printed = capsys.readouterr().out
    assert expected in printed and "posterior" in printed
    assert (tmp_path / figure).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("script", MODELS, ids=lambda path: path.stem)
def test_case_study_runs(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    assert "posterior" in capsys.readouterr().out
