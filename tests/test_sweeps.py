"""Sweeps, their reports, and `qpipe compare`."""

import csv
import re
import shlex
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qpipe.cli import sweep
from qpipe.cli.main import main
from qpipe.config import overrides
from qpipe.errors import Refusal, failure
from qpipe.report.card import model_card
from qpipe.report.choosing import picks_of, standings
from qpipe.report.points import Point, front
from qpipe.report.sweep import write_sweep_reports
from qpipe.targets.gguf.runner import LlamaRunner
from qpipe.targets.trial import Opening
from tests.gguf_builds import gguf
from tests.running import RTN, SMALL, computed, qpipe, report_of, settings_of

BUILDS = ["tiny-int8-openvino", "tiny-int4_sym-openvino", "tiny-int4_sym-awq"]


@pytest.fixture(scope="module")
def swept(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    words = [f"model={tiny}", "quant=int8,int4_sym", "quant.group_size=32", "target=openvino,awq", RTN, *SMALL]
    done = qpipe("-m", *words, "output=sweep", cwd=folder, env={"QPIPE_CACHE": str(folder / "cache")})
    return folder / "sweep", done


def rows_of(folder):
    with (Path(folder) / "report.csv").open() as file:
        return {row["build"]: row for row in csv.DictReader(file)}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_a_sweep_plans_first_skips_and_shares(swept):
    folder, done = swept
    assert done.stdout.index("skipped: AWQ's format holds 4-bit") < done.stdout.index("[1/3]")
    assert {path.name for path in folder.iterdir()} == {"report.csv", "report.html", *BUILDS}
    assert computed(folder / BUILDS[1])[0] == "quantize" and computed(folder / BUILDS[2])[0] == "export"
    rows = rows_of(folder)
    assert [rows[name]["status"] for name in (*BUILDS, "tiny-int8-awq")] == ["passed"] * 3 + ["skipped"]
    assert "quant.group_size does not apply" in rows[BUILDS[0]]["note"] and "size" in rows[BUILDS[0]]["pareto"]
    for name in BUILDS:
        report = report_of(folder / name)
        assert float(rows[name]["kl"]) == report["verify"]["kl"] and rows[name]["command"] == report["command"]
        timed = report["benchmark"]["modes"][rows[name]["timed_in"]]
        assert float(rows[name]["tokens_per_second"]) == timed["tokens_per_second"]
        assert (
            settings_of(*shlex.split(report["command"])[1:]).quant.group_size
            == report["settings"]["quant"]["group_size"]
        )


def test_the_page_stands_alone_and_has_every_part(swept):
    for path, names in ((swept[0] / "report.html", BUILDS), (swept[0] / BUILDS[1] / "report.html", BUILDS[1:2])):
        page = Page(path)
        assert not [tag for tag, attributes in page.tags if tag in ("script", "link", "img") or "src" in attributes]
        labels = [attributes["aria-label"] for tag, attributes in page.tags if tag == "svg"]
        charts = ["KL against size", "KL against speed"] * (len(names) > 1)
        assert labels == charts + ["error by layer and block"] * len(names)
        for verify, command in (
            (own["verify"], own["command"]) for own in (report_of(swept[0] / name) for name in names)
        ):
            assert all(text.strip() in page.text for text in (command, verify["runtime"], "self_attn.q_proj"))
            assert verify["source_sample"]["prompt"] == verify["sample"]["prompt"] and verify["source_sample"]["text"]


def test_users_text_stays_text(swept):
    report, nasty = report_of(swept[0] / BUILDS[0]), "=<script>`` ```|[x](y)"
    report |= {"name": nasty, "command": nasty, "source": report["source"] | {"id": nasty}}
    write_sweep_reports(Path.cwd(), [Point(nasty, "passed", nasty, nasty, report, Path(nasty))], "Sweep")
    assert "script" not in dict(Page("report.html").tags) and nasty in Page("report.html").text
    assert list(rows_of(".")) == [f"'{nasty}"]
    assert nasty not in re.sub(r"(?ms)^(`{3,})\w+$.*?^\1$", "", model_card(report))


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6), st.booleans()), max_size=9))
def test_the_front_is_what_nothing_beats(figures):
    points = [
        Point("", "passed" if passed else "failed", report={"size_bytes": size, "verify": {"kl": kl, "grade": "good"}})
        for size, kl, passed in figures
    ]
    good = [own[:2] for own in figures if own[2]]
    expected = [own for own in good if not any(a <= own[0] and b <= own[1] and (a, b) != own for a, b in good)]
    assert [(own.size, own.score("kl")) for own in front(points, "size")] == sorted(expected)


def test_only_good_builds_are_recommended_and_ties_are_marked():
    def point(name, grade, size, speeds, runs, status="passed"):
        text = {"files": [], "windows": 8, "length": 64}
        verify = {"kl": sum(runs) / 8, "kl_runs": runs, "grade": grade, "text": text, "runtime": ""}
        timed = {"modes": {"": {"tokens_per_second": sum(speeds) / 2}}, "speed_ranges": {"": speeds}}
        report = {"size_bytes": size, "source": {"sha256": ""}, "verify": verify, "benchmark": timed}
        return Point(name, status, report=report)

    runs = [0.05, 0.09] * 4
    points = [
        point("degraded", "degraded", 100, [90, 99], [0.3] * 8),
        point("past a limit", "good", 150, [80, 85], [0.15] * 8, "failed"),
        point("small", "good", 200, [50, 56], runs),
        point("fast", "good", 300, [55, 60], [0.051, 0.089] * 4),
        point("slow", "near-lossless", 400, [30, 31], [0.004] * 8),
    ]
    picks = [(own.name, own.point.name, [other.name for other in own.alike]) for own in picks_of(points)]
    assert picks == [("smallest", "small", []), ("fastest", "fast", ["small"])]
    found = [(own.rank, [other.name for other in own.same_error]) for own in standings(points).values()]
    assert [own[1] for own in found] == [[], [], ["fast"], ["small"], []] and (found[0][0], found[4][0]) == (5, 1)
    assert not {own.name for own in front(points, "size")} & {"degraded", "past a limit"}


@given(
    st.text(st.characters(exclude_categories=["C"]), min_size=1),
    st.lists(st.from_regex(r"[a-z.*,]{1,5}", fullmatch=True)),
)
def test_a_command_reads_back_as_its_values(text, names):
    values = {"calib.source": text, "quant.ignored": names, "quant.group_size": None, "quant.symmetric": True}
    assert overrides.combinations(overrides.parse(shlex.split(overrides.command_of(values))[1:], False)) == [values]


def test_equal_plans_collapse_and_a_value_that_never_fits_is_an_error(tiny, capsys):
    words = ["-m", f"model={tiny}", "quant=int8,int4_sym", "target=openvino,gguf", "until=plan"]
    assert main([*words, "quant.group_size=null,64", "target.split_size=1GB", "quant.symmetric=true"]) == 0
    shown = capsys.readouterr().out
    assert (
        "plan: 4 of 4 build(s)" in shown and shown.count("2 jobs collapsed") == 4 and "target.split_size does" in shown
    )
    assert main(["-m", f"model={tiny}", "quant.group_size=32,48", "until=plan"]) == 2
    assert "48 does not divide" in capsys.readouterr().out and not Path("outputs").exists()
    Path("report.csv").write_text("my own table")
    assert main([*words, "output=."]) == 2 and "would be overwritten" in capsys.readouterr().err


@pytest.mark.parametrize("error", [failure("quantize was killed.", "again."), OSError(28, "No space left")])
def test_it_goes_on_past_a_job_that_fails(swept, tiny, monkeypatch, error):
    def execute(plan):
        if plan.settings.quant.bits == 4:
            raise error
        return report_of(swept[0] / BUILDS[0])

    monkeypatch.setattr(sweep, "execute", execute)
    assert main(["-m", f"model={tiny}", "quant=int4_sym,int8", "output=out"]) == 1
    assert [row["status"] for row in rows_of("out").values()] == ["error", "passed"]


def test_compare_reads_reports_and_refuses_what_it_cannot_place(swept, capsys):
    assert main(["compare", str(swept[0]), str(swept[0] / BUILDS[0] / "model")]) == 0
    assert {name: row["kl"] for name, row in rows_of("outputs/compare").items()} == {
        name: rows_of(swept[0])[name]["kl"] for name in BUILDS
    }
    assert not Path("cache").exists()
    shutil.copytree(swept[0] / BUILDS[0] / "model", "theirs")
    for words, expected in (
        (["theirs"], "add model="),
        (["absent"], "does not exist"),
        (["outputs"], "is no build"),
        (["theirs", "quant=int8"], "does not take"),
    ):
        assert main(["compare", *words]) == 2 and expected in capsys.readouterr().err


def test_compare_measures_builds_that_have_no_report(swept, tiny):
    shutil.copytree(swept[0].parent / "cache", "cache")
    for name, source in (("ir", BUILDS[1]), ("packed", BUILDS[2])):
        shutil.copytree(swept[0] / source / "model", name)
    shutil.copy(gguf(tiny, "quant=q8_0", RTN).folder / "model.gguf", "Q8.gguf")
    qpipe("compare", str(swept[0] / BUILDS[0]), "ir", "packed", "Q8.gguf", "output=out")
    rows, known = rows_of("out"), rows_of(swept[0])
    assert [row["status"] for row in rows.values()] == ["passed", "scored", "scored", "scored"]
    for name, source in (("ir", BUILDS[1]), ("packed", BUILDS[2])):
        assert float(rows[name]["kl"]) == pytest.approx(float(known[source]["kl"]), rel=1e-3)
        assert rows[name]["size_bytes"] == known[source]["size_bytes"]
    assert float(rows["Q8.gguf"]["kl"]) < 0.01 and all(float(row["tokens_per_second"]) > 0 for row in rows.values())
    assert Page("out/report.html").text.count("Error against size and speed") == 1
    Path("Q8.gguf").write_bytes(Path("Q8.gguf").read_bytes()[:-100])
    with pytest.raises(Refusal, match="truncated"):
        LlamaRunner(Opening(Path("Q8.gguf"), None, 1, Path(), 64, False))
