import csv
import json

import pytest
from support.scripted import scripted_llm
from support.stand_in_sensors import Termux

from mobile_llm.cli import sustained as module
from mobile_llm.cli.sustained import Sample, chart, charts, describe, summarise, sustained
from mobile_llm.errors import MobileLLMError
from mobile_llm.power.battery import TermuxBattery
from mobile_llm.power.readings import Readings

# 20 tokens/s at 7 W for a minute, then 12 at 4 W for two.
RUN = [
    Sample(t, t + 5, 100 if t < 60 else 60, 0, Readings(30 + t / 20, battery_percent=80 - t // 60, watts=watts))
    for t, watts in zip(range(0, 180, 5), [7] * 12 + [4] * 24, strict=True)
]


def test_figures():
    figures = summarise(RUN, idle=1.0)
    assert (figures["peak_tokens_per_second"], figures["sustained_tokens_per_second"]) == (20, 12)
    assert figures["joules_per_token"] == pytest.approx((6 * 60 + 3 * 120) / (1200 + 1440))
    assert (figures["highest_temperature"], figures["battery_used_percent"]) == (38.75, 2)
    assert summarise(RUN, idle=None)["joules_per_token"] is None
    assert summarise(RUN, idle=9.0)["joules_per_token"] is None


def test_the_report_fits_a_phone():
    lines = charts(RUN) + describe(summarise(RUN, 12.5 / 10) | {"ended": "battery"})
    assert max(map(len, lines)) <= 40
    assert "Sustained  12.0 tok/s (60%)" in lines


def test_bars():
    assert chart([8, 4, None, 1, 0], 0.0) == ["   8.0│█    ", "      │█    ", "      │██   ", "   0.0│██ ▄ "]


def test_a_run_with_no_sensors(tmp_path, capsys):
    with scripted_llm(max_rate=100) as llm:
        figures = sustained(llm, 0.01, tmp_path / "run.csv")
        assert llm.speculate
    rows = list(csv.DictReader((tmp_path / "run.csv").read_text().splitlines()))
    assert sum(int(row["tokens"]) for row in rows) == figures["tokens"]
    assert 0 < figures["tokens"] <= 100 * figures["seconds"] + 2
    assert "Tokens a second" in capsys.readouterr().out


def test_energy_is_the_draw_under_load_less_idle(tmp_path, monkeypatch, capsys):
    termux = Termux(tmp_path, monkeypatch)
    termux.reports(current=-250000)  # 1 W
    monkeypatch.setattr(TermuxBattery, "period", 0.0)
    monkeypatch.setattr("mobile_llm.power.sensors.LONGEST_PERIOD", 0.05)
    measure = module.measure

    def under_load(llm, seconds):
        termux.reports(current=-1500000)  # 6 W
        while llm.governor.readings().watts != 6:
            pass
        return measure(llm, seconds)

    monkeypatch.setattr(module, "measure", under_load)
    with scripted_llm(max_rate=50) as llm:
        sustained(llm, 0.05, as_json=True)
    figures = json.loads(capsys.readouterr().out)
    assert figures["idle_watts"] == 1
    assert figures["joules_per_token"] == pytest.approx(5 * figures["seconds"] / figures["tokens"], rel=0.25)


@pytest.mark.parametrize(("status", "ended"), [({"temperature": 50}, "time"), ({"percentage": 2}, "battery")])
def test_a_hot_or_flat_phone_still_gets_its_report(tmp_path, monkeypatch, status, ended):
    Termux(tmp_path, monkeypatch).reports(**status, current=None)
    with scripted_llm() as llm:
        figures = sustained(llm, 0.005 if ended == "time" else 10)
    assert figures["ended"] == ended
    assert (figures["tokens"] == 0) == (ended == "time")


@pytest.mark.parametrize("minutes", [0, -1, float("nan"), float("inf")])
def test_bad_minutes(minutes):
    with pytest.raises(MobileLLMError, match="minutes"):
        sustained(None, minutes)
