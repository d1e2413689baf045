import json
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import thesis_ext as tx
from thesis_ext.cli.table_options import series_options
from thesis_ext.io.series import load_series
from thesis_ext.io.step import Step, infer_step

HOURS = pd.date_range("2021-03-11 20:00", periods=60, freq="h")
DAYS = pd.date_range("1999-12-20", periods=60)
MONTHS = pd.date_range("1949-01-01", periods=30, freq="MS")


def table(stamps, header="when"):
    return f"{header};x\n" + "".join(f"{stamp};{row}\n" for row, stamp in enumerate(stamps))


@pytest.mark.parametrize(
    ("name", "column", "rows", "step", "usable", "first", "last"),
    [
        ("uci_air_quality.csv", "CO(GT)", 2000, "1 hour", 1600, "2004-03-10 18:00=2.6", "2004-06-02=0.8"),
        ("uci_household_power.txt", 0, 3000, "1 minute", 3000, "2006-12-16 17:24=4.216", "2006-12-18 19:23=4.642"),
        ("uci_beijing_pm25.csv", "pm2.5", 3000, "1 hour", 2871, "2010-01-02=129", "2010-05-05 23:00=10"),
        ("uci_seoul_bikes.csv", "Temperature(°C)", 2160, "1 hour", 2160, "2017-12-01=-5.2", "2018-02-28 23:00=1.8"),
        ("fred_wti.csv", "DCOILWTICO", 1228, "1 working day", 1185, "2014-01-02=95.14", "2018-09-17=68.86"),
        ("open_meteo_berlin.csv", 3, 1000, "1 day", 1000, "2014-10-28=45.4", "2017-07-23=67.1"),
        ("smard_load.csv", 0, 2976, "15 minutes", 1089, "2025-05-01=10493.75", "2025-05-12 15:45=12864.25"),
        ("pjm_aep_2014.csv", "AEP_MW", 8759, "1 hour", 8758, "2014-01-01 01:00=15441", "2015-01-01=16375"),
        ("montreal_bikes.csv", "Côte-Sainte-Catherine", 310, "1 day", 310, "2012-01-01=0", "2012-11-05=1170"),
    ],
)
def test_real_exports(data_dir, name, column, rows, step, usable, first, last):
    frame, report = load_series(data_dir / "wild" / name)
    values = (frame[column] if isinstance(column, str) else frame.iloc[:, column]).dropna()
    assert (report.rows, len(values)) == (rows, usable)
    assert report.step.startswith(step)
    assert bool(report.markers) == (name == "uci_air_quality.csv")
    for position, (time, value) in ((0, first.split("=")), (-1, last.split("="))):
        assert (values.index[position], values.iloc[position]) == (pd.Timestamp(time), float(value))


@pytest.mark.parametrize(
    ("index", "header", "spelling"),
    [
        (HOURS, "when", "%Y-%m-%dT%H:%M:%S.000"),
        (HOURS, "when", "%Y-%m-%d %H"),
        (HOURS, "when", "%d.%m.%Y %H.%M.%S"),
        (HOURS, "when", "%d.%m.%y, %H:%M Uhr"),
        (HOURS, "when", "%m/%d/%Y %I:%M:%S %p"),
        (HOURS, "when", "%b %d, %Y at %I%p"),
        (HOURS, "when", "%A, %d %B %Y %H:%M"),
        (HOURS, "when", "%a %b %d %H:%M:%S %Y"),
        (HOURS, "when", "%d%b%Y:%H:%M:%S"),
        (HOURS, "when", "%Y%m%d:%H%M"),
        (HOURS, "MESS_DATUM", "%Y%m%d%H"),
        (HOURS, "Time;Date", "%I:%M %p;%m/%d/%Y"),
        (HOURS, "Date;Period", "%Y-%m-%d;%H:00-%H:59"),
        (HOURS, "Date;Time", "%Y%m%d;%H%M"),
        (HOURS, "YEAR;MO;DY;HR", "%Y;%m;%d;%H"),
        (HOURS, "Year;DOY;Hour;Minute", "%Y;%j;%H;%M"),
        (DAYS, "when", "%d/%m/%y"),
        (DAYS, "when", "%m-%d-%y"),
        (DAYS, "when", "%y-%m-%d"),
        (DAYS, "when", "%d-%b-%y"),
        (DAYS, "when", "%Y%m%d"),
        (DAYS, "when", "%Y年%m月%d日"),
        (DAYS, "Day;Month;Year", "%d;%B;%Y"),
        (pd.date_range("2010", periods=99, freq="ME"), "when", "%d/%m/%y"),
        (MONTHS, "when", "%Y-%m"),
        (MONTHS, "when", "%m/%Y"),
        (MONTHS, "when", "%YM%m"),
        (MONTHS, "when", "%Y %b"),
        (MONTHS, "when", "%b-%y"),
        (MONTHS, "Month", "%Y%m"),
        (MONTHS, "Date", "%Y.%m"),
        (MONTHS, "Year;Month", "%Y;%b"),
        (pd.date_range("1700", periods=30, freq="YS"), "Year", "%Y"),
        (pd.date_range("2019-12-02", periods=9, freq="W-MON"), "when", "%G-W%V"),
    ],
)
def test_time_spellings(file, index, header, spelling):
    frame = tx.read_series(file(table(index.strftime(spelling), header)))
    assert frame.index.tolist() == index.tolist()
    assert frame.to_dict("list") == {"x": list(range(len(index)))}


@pytest.mark.parametrize(
    ("header", "stamps", "times"),
    [
        ("when", ["2020-12-31 23:00", "2020-12-31 24:00"], ["2020-12-31 23:00", "2021"]),
        ("Date;Hour", ["2020-12-31;23", "2020-12-31;24"], ["2020-12-31 23:00", "2021"]),
        ("when", ["2020-01-01", "2020-01-01 1:00"], ["2020", "2020-01-01 01:00"]),
        ("when", ["1. März 2020", "2nd Mar 2020", "3 août 2020"], ["2020-03-01", "2020-03-02", "2020-08-03"]),
        ("when", ["2020Q1", "2020-Q2", "Q3 2020"], ["2020-01", "2020-04", "2020-07"]),
        ("Date", ["2020.1", "2020.2", "2020.3", "2020.4", "2021.1"], ["2020", "2020-04", "2020-07", "2020-10", "2021"]),
        ("Quarter", ["2020-01", "2020-02"], ["2020-01", "2020-04"]),
        ("Month", ["2020-01", "2020-02", "2021-01"], ["2020-01", "2020-02", "2021-01"]),
        ("Date", ["2020.09", "2020.1", "2020.11"], ["2020-09", "2020-10", "2020-11"]),
        ("when", ["2001-02", "2002-03", "2003-04"], ["2001", "2002", "2003"]),
        ("Fiscal year", ["2018/19", "2019/20"], ["2018", "2019"]),
        ("Week", ["2023-01", "2023-02"], ["2023-01-02", "2023-01-09"]),
        ("Year;mm", ["2020;812", "2021;790"], ["2020", "2021"]),
        ("Date;Hour;Min;Max", ["2020-01-01;1;7;9", "2020-01-01;2;5;8"], ["2020-01-01 01:00", "2020-01-01 02:00"]),
        ("time", ["1949.0", "1949.083", "1949.167"], ["1949-01", "1949-02", "1949-03"]),
        ("Date", ["43831", "43831,5"], ["2020-01-01", "2020-01-01 12:00"]),
        ("when", ["1577836800", "1577840400"], ["2020-01-01 00:00Z", "2020-01-01 01:00Z"]),
        ("timestamp", ["1577836800000", "1577836800250"], ["2020-01-01 00:00Z", "2020-01-01 00:00:00.25Z"]),
        ("when", ["2020-01-01T00:00+05:30", "2020-01-01T01:00+0530"], ["2019-12-31 18:30Z", "2019-12-31 19:30Z"]),
        ("when", ["2020-10-25 02:00+02:00", "2020-10-25 02:00+01:00"], ["2020-10-25 00:00Z", "2020-10-25 01:00Z"]),
        ("when", ["2020-11-01 1:00 AM EDT", "2020-11-01 1:00 AM EST"], ["2020-11-01 05:00Z", "2020-11-01 06:00Z"]),
        ("when", ["2020-03-06 00:00-05:00", "2020-03-09 00:00-04:00"], ["2020-03-06", "2020-03-09"]),
    ],
)
def test_special_stamps(file, header, stamps, times):
    assert tx.read_series(file(table(stamps, header))).index.tolist() == [pd.Timestamp(time) for time in times]


@pytest.mark.parametrize(
    ("above", "row", "below"),
    [
        ("Price,x\nTicker,ACME\nDate,\n", "%F %T,@", ""),
        ('"TOA5","site","CR1000",1\n"TIMESTAMP","RECORD","x"\n"TS","RN","Deg C"\n"","","Avg"\n', '"%F %T",@,@', ""),
        ("#YY  MM DD hh mm x\n#yr  mo dy hr mn degT\n", "%Y %m %d %H %M  @", ""),
        ("# STN = station\n#\n# YYYYMMDD,HH,   x\n#\n", "%Y%m%d, %H,   @", ""),
        ("Latitude:\t45.0\nElevation:\t250\n\ntime,x\n", "%Y%m%d:%H%M,@", "\nx: irradiance\n\n(c) 2001-2024\n"),
        ("Timestamp,x\nlocal time,knots\n", "%F %T,@", "End of report\n"),
        ("Period;x\n", "Mo., %d.%m.%Y %H:%M - %d.%m.%Y %H:59;@,0", ""),
        ("| date | x |\n|---|---|\n", "| %F %R | @ |", ""),
    ],
)
def test_layouts_of_loggers_and_data_services(file, above, row, below):
    rows = "".join(time.strftime(row).replace("@", str(n)) + "\n" for n, time in enumerate(HOURS))
    frame = tx.read_series(file(above + rows + below))
    assert (frame.index.tolist(), frame.to_dict("list")) == (HOURS.tolist(), {"x": list(range(60))})


def test_dates_that_fit_both_orders_are_asked_about(file):
    path = file(table(["01/02/2020", "02/02/2020", "03/02/2020"]))
    with pytest.raises(ValueError, match=r"line 2.*date_order='dmy' \(--date-order dmy\)"):
        tx.read_series(path)
    assert tx.read_series(path, date_order="dmy").index[0] == pd.Timestamp("2020-02-01")
    assert tx.read_series(path, date_order="mdy").index[0] == pd.Timestamp("2020-01-02")


@pytest.mark.parametrize("spelling", ["%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y"])
@pytest.mark.parametrize("frequency", ["MS", "QS"])
def test_a_monthly_step_over_more_than_a_year_settles_the_order(file, spelling, frequency):
    index = pd.date_range("2015", "2017-06", freq=frequency)
    frame, report = load_series(file(table(index.strftime(spelling))))
    assert frame.index.tolist() == index.tolist()
    assert "only one gives a row every month" in str(report)


@pytest.mark.parametrize(
    "index", [MONTHS[:12], pd.date_range("2001-07", periods=20, freq="12MS"), pd.date_range("2020", "2022")]
)
def test_other_patterns_do_not_settle_the_order(file, index):
    with pytest.raises(ValueError, match="--date-order"):
        tx.read_series(file(table(index[index.day <= 12].strftime("%d/%m/%Y"))))


@pytest.mark.parametrize(("header", "spelling"), [("when", "%d%m%Y%H%M"), ("a;b", "%d%m%y;%Hh")])
def test_time_format_reads_any_spelling(file, header, spelling):
    path = file(table(HOURS.strftime(spelling), header))
    time = header.split(";") if ";" in header else None
    assert tx.read_series(path, time=time, time_format=spelling.replace(";", " ")).index.tolist() == HOURS.tolist()
    with pytest.raises(ValueError, match="--time-format"):
        tx.read_series(path, time=time, time_format="%Y/%m")


def test_true_and_false_are_inputs(file):
    frame = tx.read_series(file("day,x,holiday\n2020-01-01,5,TRUE\n2020-01-02,6,False\n"))
    assert frame["holiday"].tolist() == [1, 0]


def test_one_late_date_settles_the_order(file):
    index = pd.date_range("2020-02-01", "2020-02-13", freq="10min")
    assert tx.read_series(file(table(index.strftime("%d/%m/%Y %H:%M")))).index.tolist() == index.tolist()


@pytest.mark.parametrize(
    ("stamps", "message"),
    [
        (["13/01/2020", "14/01/2020", "01/15/2020"], "line 4.*is not day-first"),
        (["2020-02-28", "2020-02-30", "2020-03-01"], "line 3.*not a date"),
        (["2020-02-27", "2020-02-28", "2020-02-30"], "line 4.*not a date"),
        (["2020-01-01 01:00", "2020-01-01 25:00", "2020-01-02 02:00"], "line 3.*time of day"),
        (["2020-01-01 01:00Z", "2020-01-01 02:00"], "line 3.*no time zone"),
        ([f"{day}/02/21" for day in range(20, 30)], "line 11"),
        (["Jan-01", "Jan-02", "Jan-03"], "no year"),
        (["2020-01-01", "", "", "2020-01-02"], "no time on lines 3, 4"),
        (["2020-1", "2020-2", "2021-1"], "half-year.*--time-format %Y-%m"),
        (["1510200030", "1510200130"], "--time-format"),
        ([f"{day:%Y-%d-%m}" if day.day <= 12 else f"{day:%F}" for day in DAYS], "line 15.*day and month swapped"),
        ([f"{year:02}-12-31" for year in range(1, 21)], "--date-order"),
        ([f"{month} {year % 100:02}" for year in range(1930, 2030) for month in ("Jan", "Jul")], "either century"),
        (["a", "b"], "--time"),
        (["1", "2"], "--time"),
    ],
)
def test_bad_times_name_the_cause(file, stamps, message):
    with pytest.raises(ValueError, match=message):
        tx.read_series(file(table(stamps)))


def test_the_time_column_is_chosen_or_named(file):
    path = file(
        "printed,sunrise,date,Hour,x\n" + "".join(f"2021-01-01,{d:%F} 06:1{d.day % 9},{d:%F},7,1\n" for d in DAYS)
    )
    frame, report = load_series(path)
    assert (frame.index.tolist(), list(frame), list(report.left_out)) == (
        list(DAYS),
        ["Hour", "x"],
        ["printed", "sunrise"],
    )
    assert tx.read_series(path, time=" SUNRISE").index[0].hour == 6


def test_several_series_in_one_file_are_not_averaged_unasked(file):
    path = file("date,city,x\n" + "".join(f"{day:%F},Oslo,1\n{day:%F},Rome,3\n" for day in DAYS))
    with pytest.raises(ValueError, match="--where city=Oslo"):
        tx.read_series(path)
    assert tx.read_series(path, where={"CITY": "rome"})["x"].tolist() == [3] * 60
    for how, value in {"mean": 2, "sum": 4, "first": 1, "last": 3}.items():
        assert tx.read_series(path, duplicates=how)["x"].tolist() == [value] * 60


def test_the_columns_that_tell_series_apart_are_named(file):
    keys = [(day, store, item) for day in DAYS for store in ("north", "south") for item in ("tea", "milk")]
    rows = [f"{day:%F},{n * 7 % 11},{store},{item}\n" for n, (day, store, item) in enumerate(keys)]
    path = file("date,sales,store,item\n" + "".join(rows))
    with pytest.raises(ValueError, match="--where store=north --where item=tea"):
        tx.read_series(path)
    assert len(tx.read_series(path, where={"store": "north", "item": "tea"})) == 60


@given(
    st.lists(st.datetimes(datetime(1700, 1, 1), datetime(2200, 1, 1)), min_size=2, max_size=8, unique=True),
    st.sampled_from(["%Y-%m-%d %H:%M:%S.%f", "%Y-%m-%dT%H:%M:%S.%f+05:30", "%d %b %Y, %I:%M:%S.%f %p"]),
)
def test_any_time_is_read_as_strptime_reads_it(tmp_path_factory, times, spelling):
    stamps = [time.strftime(spelling) for time in times]
    (path := tmp_path_factory.getbasetemp() / "times.csv").write_text(table(stamps))
    expected = sorted(datetime.strptime(stamp, spelling.replace("+05:30", "%z")) for stamp in stamps)
    assert tx.read_series(path).index.tolist() == expected


def test_the_report_and_warnings_tell_what_was_changed(file):
    rows = [f"{time},{20 + row % 13},a" for row, time in enumerate(HOURS) if row not in (5, 6, 30)]
    rows += [f"{HOURS[0]},22,a", rows[1], f"{HOURS[30]},-9999,a", f"{HOURS[5]},-9999,a"]
    path = file("\n".join(["t,x,site", *reversed(rows)]))
    frame, report = load_series(path)
    assert frame.index.tolist() == HOURS.delete(6).tolist()
    assert frame["x"].iloc[:2].tolist() == [21, 21]
    expected = {"rows": 61, "step": "1 hour", "gaps": 1, "absent_steps": 1, "duplicates": 2, "missing": {"x": 2}}
    assert json.loads(json.dumps(report.as_dict())).items() >= expected.items()
    assert all(
        text in str(report)
        for text in ("time column    t,", "site (text)", "-9999 was read as missing", "--keep", "averaged")
    )
    with pytest.warns(UserWarning, match="-9999|averaged") as caught:
        tx.read_series(path)
    assert len(caught) == 2


def test_flags_reach_the_reader(file):
    app = typer.Typer()

    @app.command()
    @series_options
    def show(path: Path, *, reading: dict[str, Any]) -> None:
        print(load_series(path, **reading)[0].to_csv())

    path = file("d;site;x\n01/02/2020;a;1.234\n01/02/2020;b;2.000\n02/02/2020;a;ERR\n")
    flags = ["--date-order", "dmy", "--decimal", ",", "--missing", "ERR", "--where", "site=a", "--keep=-200"]
    assert CliRunner().invoke(app, [str(path), *flags]).output.split() == ["d,x", "2020-02-01,1234.0", "2020-02-02,"]


STEPS = {
    "250ms": "250 milliseconds",
    "15min": "15 minutes",
    "h": "1 hour",
    "D": "1 day",
    "B": "1 working day (Mon–Fri)",
}
STEPS |= {"W": "1 week", "28D": "4 weeks", "30D": "30 days", "MS": "1 month", "ME": "1 month", "QE": "1 quarter"}
STEPS |= {"YS": "1 year", "YE": "1 year"}


@pytest.mark.parametrize("frequency", STEPS)
@given(st.dates(pd.Timestamp("1990").date(), pd.Timestamp("2030").date()), st.sets(st.integers(1, 58), max_size=8))
def test_steps_are_found_despite_gaps(frequency, start, absent):
    full = pd.date_range(start, periods=65, freq=frequency)
    kept = [row for row in range(60) if row not in absent]
    step = infer_step(full[kept][::-1])
    assert str(step) == STEPS[frequency]
    assert step.positions(full[kept]).tolist() == kept
    assert Step(**asdict(step)).after(full[59], 5).tolist() == full[60:].tolist()


@pytest.mark.parametrize("frequency", ["h", "D"])
def test_steps_cross_a_change_of_the_clocks(frequency):
    index = pd.date_range("2021-03-27", periods=40, freq=frequency, tz="Europe/Berlin")
    step = infer_step(index)
    assert step.positions(index).tolist() == list(range(40))
    assert step.after(index[0], 39).tolist() == index[1:].tolist()


def _monthly(*days):
    months = pd.date_range("2015", periods=130, freq="MS")
    return pd.DatetimeIndex([month + pd.DateOffset(day=day) for month in months for day in days])


CALENDARS = {name: pd.date_range("2015", periods=130, freq=name) for name in ("BME", "BMS", "BQE", "SMS", "SME")}
CALENDARS |= {name: pd.date_range("2015", periods=130, freq=name) for name in ("WOM-3FRI", "2W", "10D")}
CALENDARS["LWOM-THU"] = pd.date_range("2015", periods=130, freq=pd.offsets.LastWeekOfMonth(weekday=3))
CALENDARS |= {str(days): _monthly(*days) for days in [(29,), (30,), (10, 25), (1, 11, 21)]}
CALENDARS["payday"] = pd.DatetimeIndex([pd.offsets.BDay().rollback(day) for day in _monthly(15, 31)])
CALENDARS["the 1st or the Friday before"] = pd.DatetimeIndex([pd.offsets.BDay().rollback(day) for day in _monthly(1)])


@pytest.mark.parametrize(
    ("step", "last", "expected"),
    [
        (Step("months", 12), "2020-01-01", datetime(2320, 1, 1)),
        (Step("days", 1), "2262-01-01", datetime(2262, 10, 28)),
        (Step("nanoseconds", 3600 * 10**9), "2262-04-11", datetime(2262, 4, 23, 12)),
    ],
)
def test_times_in_nanoseconds_are_continued_past_2262(step, last, expected):
    assert step.after(pd.Timestamp(last).as_unit("ns"), 300)[-1] == expected


@pytest.mark.parametrize("name", CALENDARS)
@settings(max_examples=8)
@given(st.integers(0, 50), st.sets(st.integers(1, 58), max_size=4))
def test_calendars_are_continued_on_their_own_dates(name, first, absent):
    full = CALENDARS[name][first : first + 75] + pd.Timedelta(hours=9)
    kept = [row for row in range(60) if row not in absent]
    step = Step(**json.loads(json.dumps(asdict(infer_step(full[kept])))))
    assert step.positions(full[kept]).tolist() == kept
    assert step.after(full[59], 15).tolist() == full[60:].tolist()


def test_rows_that_kept_their_times_of_day_through_a_change_of_the_clocks_keep_them():
    index = pd.date_range("2021-03-20", "2021-11-05", freq="6h").tz_localize("Europe/Berlin")
    assert infer_step(index[:-40]).after(index[-41], 40).tolist() == index[-40:].tolist()


def test_several_series_are_read_by_their_keys(file):
    path = file("day,shop,n\n2020-01-02,07,4\n2020-01-01,7,1\n2020-01-01,07,3\n2020-01-02,7,2\n2020-01-02,7,2\n")
    frame = tx.read_series(path, series="Shop")
    assert frame.index.names == ["shop", "day"]
    assert (frame.loc["07", "n"].tolist(), frame.loc["7", "n"].tolist()) == ([3, 4], [1, 2])
    with pytest.raises(ValueError, match="line 3, column 'shop': '' does not say which series"):
        tx.read_series(file("day,shop,n\n2020-01-01,a,4\n2020-01-02,,1\n"), series="shop")


def test_a_second_series_is_not_averaged_in_however_short_it_is(file):
    days = pd.date_range("2020", periods=100).strftime("%F")
    lines = [f"{day},letters,1000" for day in days] + [f"{day},parcels,20" for day in days[-2:]]
    with pytest.raises(ValueError, match="--series kind"):
        tx.read_series(file("\n".join(["day,kind,n", *lines, ""])))


def test_irregular_steps():
    jitter = pd.to_timedelta(np.random.default_rng(0).integers(-3, 4, 60), unit="s")
    assert str(infer_step(HOURS + jitter)) == "1 hour"
    assert str(infer_step(pd.date_range("2020", periods=30, freq="BME"))) == "1 month"
    assert str(infer_step(DAYS[DAYS.day_of_week != 6])) == "1 working day (Mon, Tue, Wed, Thu, Fri, Sat)"
    with pytest.raises(ValueError, match="at least 2"):
        infer_step(DAYS[:1])
