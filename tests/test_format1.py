"""Model files of release 0.1.0 give the reports, bands and exports that they gave then."""

import json

import pytest

import torchsysid as tsi
from torchsysid.cli import main

from .fixtures import format1

EXPECTED = json.loads(format1.FIGURES.read_text())


def assert_same(found, expected, where="figures"):
    """Every expected entry is there, and equal to rounding. New keys are welcome."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_same(found[key], value, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, value in enumerate(expected):
            assert_same(found[index], value, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-6, abs=1e-7), where
    else:
        assert found == expected, where


def opened(name):
    model = tsi.load(format1.path_of(name))
    return model, format1.data_for(model, EXPECTED)


@pytest.mark.parametrize("name", format1.NAMES)
def test_validate_gives_the_same_figures(name):
    report = tsi.validate(*opened(name)).to_dict()
    assert_same(format1.report_figures(report), EXPECTED[name]["report"])


@pytest.mark.parametrize("name", format1.NAMES)
def test_the_free_run_and_its_band_are_the_same(name):
    assert_same(format1.band_figures(*opened(name)), EXPECTED[name]["band"])


@pytest.mark.parametrize("name", format1.NAMES)
def test_saving_again_keeps_the_band(name, tmp_path):
    model, data = opened(name)
    tsi.save(model, tmp_path / "again.pt")
    assert_same(format1.band_figures(tsi.load(tmp_path / "again.pt"), data), EXPECTED[name]["band"])


@pytest.mark.parametrize("export", format1.EXPORTS)
@pytest.mark.parametrize("name", format1.NAMES)
def test_exports_give_the_same_outputs(name, export, tmp_path):
    assert_same(format1.EXPORTS[export](*opened(name), tmp_path), EXPECTED[name][export])


def test_the_validate_command_inherits_the_reading_options(tmp_path):
    command = ["validate", str(format1.path_of("identify")), str(format1.LOG)]
    assert main([*command, "--out", str(tmp_path / "report.json")]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert_same(format1.report_figures(report), EXPECTED["command"])
    assert main([*command, "--no-inherit"]) == 1
