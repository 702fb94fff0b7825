import json
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest

import torchsysid as tsi
from torchsysid.errors import DataError, NotFittedError, SettingError

NAMES = "<script>alert(1)</script>", r"_$\broken{$"


@pytest.fixture(scope="module")
def models(make):
    train = make.coupled(400, 0)
    return make.arx(train), make.arx(train, tsi.Lags(y=3, u=3))


def test_rows_hold_each_models_scores_on_the_same_samples(make, models):
    test = make.coupled(300, 1)
    comparison = tsi.compare(list(models), test, warmup=20, despike=False)
    assert (comparison.warmup, comparison.scored) == (20, 280)
    assert [row[:2] for row in comparison.rows] == [
        (output, name) for output in test.output_names for name in ("model 1", "model 2")
    ]
    for number, model in enumerate(models):
        errors = (test.y[20:] - model.simulate(test.u, test.y[:20])).detach()
        rows = comparison.rows[number::2]
        np.testing.assert_allclose([row.rmse for row in rows], errors.square().mean(0).sqrt())
        assert f"{rows[0].rmse:.4g}" in str(comparison)


def test_the_warmup_suits_the_model_that_needs_most(make, linear):
    slow = make.arx(make.first_order(500, 0), tsi.Lags(y=1, u=[1, 70]))
    comparison = tsi.compare([linear, slow], make.first_order(300, 1))
    assert [report.scored for report in comparison.reports.values()] == [230, 230]
    with pytest.raises(SettingError, match="at least 70"):
        tsi.compare([linear, slow], make.first_order(300, 1), warmup=10)


def test_channels_are_matched_by_name(make):
    train, test = (make.coupled(400, seed).rename(["a", "b"], ["c", "d"]) for seed in (0, 1))
    swapped = train.select(["b", "a"], ["d", "c"])
    comparison = tsi.compare([make.arx(train), make.arx(swapped)], test)
    scores = np.array([row[3:] for row in comparison.rows])
    np.testing.assert_allclose(scores[::2], scores[1::2], rtol=1e-6)
    assert not np.allclose(scores[0], scores[2])


@pytest.mark.filterwarnings("error")
def test_names_stay_text_on_the_page(make, models, tmp_path):
    comparison = tsi.compare(dict(zip(NAMES, models, strict=True)), make.coupled(700, 1))
    comparison.save(tmp_path / "all.html")
    comparison.save(tmp_path / "all.json")

    page = (tmp_path / "all.html").read_text(encoding="utf-8")
    assert "<script" not in page
    figures = [part[: part.index("</svg>")] for part in page.split("<svg")[1:]]
    assert len(figures) == 5
    for figure in figures:
        assert set(NAMES) <= set(ElementTree.fromstring(f"<svg{figure}</svg>").itertext())
    saved = json.loads((tmp_path / "all.json").read_bytes())
    assert saved == comparison.to_dict()
    assert tuple(saved["reports"]) == NAMES


@pytest.mark.filterwarnings("error")
def test_a_model_that_diverges_is_listed_beside_the_others(make, linear):
    unstable = make.arx(make.first_order(40, 0, pole=1.3, noise=0))
    comparison = tsi.compare({"good": linear, "wild": unstable}, make.first_order(4000, 1))
    assert [np.isfinite(row.rmse) for row in comparison.rows] == [True, False]
    assert "<td>diverged</td>" in comparison._repr_html_()


def test_bad_arguments_name_the_model(make, models, linear):
    test, blank = make.coupled(200, 1), tsi.StateSpace(2, 0)
    for given, error, message in [
        (models[0], SettingError, "list or dict"),
        ([models[0]], SettingError, "use validate"),
        ([models[0], "b.pt"], SettingError, "'model 2' is not a dynamic model"),
        ({"a": models[0], "b": blank}, NotFittedError, "'b' is not fitted"),
        ({"a": models[0], "b": linear}, DataError, "'b' does not match"),
    ]:
        with pytest.raises(error, match=message):
            tsi.compare(given, test)
