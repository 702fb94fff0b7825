import json
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure

import torchsysid as tsi
from torchsysid.errors import SettingError
from torchsysid.validation import plots

NAMES = ["_hidden", r"$\broken{$"], ["<script>alert(1)</script>", "温度 {0} & °C"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.drawn, self.cells = [], [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [v for k, v in attributes if k in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        if self.tags and self.tags[-1] in ("text", "td"):
            (self.cells if self.tags[-1] == "td" else self.drawn).append(data)


@pytest.mark.filterwarnings("error")
def test_names_stay_text_and_the_page_stands_alone(make, tmp_path):
    model = make.arx(make.coupled(400, 0).rename(*NAMES))
    model.note(candidates=[{"model": "<i>first</i>", "error": 0.123456}, {"model": "second"}])
    report, style = tsi.validate(model, make.coupled(200, 1)), dict.copy(matplotlib.rcParams)
    report.save(tmp_path / "report.html")
    report.save(tmp_path / "report.json")

    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert not {"script", "i", "img", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert {*NAMES[0], *NAMES[1]} <= set(page.drawn)
    assert {*NAMES[1], "<i>first</i>", "0.1235", "free-run", "1-step"} <= set(page.cells)
    assert json.loads((tmp_path / "report.json").read_bytes()) == report.to_dict()
    assert dict.copy(matplotlib.rcParams) == style


def test_a_long_record_makes_a_small_page_that_keeps_its_peaks(make, additive, tmp_path):
    test = make.output_error(100_000, 1)
    report = tsi.validate(additive, test)
    report.save(tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 500_000
    plots.simulation(ax := Figure().add_subplot(), report, "y")
    assert np.nanmax(ax.lines[0].get_ydata()) == test.y.max()


def test_plots_draw_the_reports_numbers(make, linear):
    report = tsi.validate(linear, make.first_order(200, 1))
    expected = {
        plots.residuals: report.run.measured - report.run.simulated,
        plots.horizon: report.horizon.rmse,
        plots.autocorrelation: report.residuals[0].free_run.values,
        plots.cross_correlation: report.residuals[0].inputs["u"].values,
        plots.step_response: report.behaviour.steps[0].up,
        plots.static_curve: report.behaviour.static[0].y,
        plots.stability: report.behaviour.static[0].radius,
    }
    for plot, values in expected.items():
        plot(ax := Figure().add_subplot(), report)
        np.testing.assert_array_equal(ax.lines[0].get_ydata(), values.ravel())
    with pytest.raises(SettingError, match="choices are"):
        plots.horizon(ax, report, "level")
