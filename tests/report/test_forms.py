"""The report as a table, as JSON and as a page; and the logs."""

import dataclasses
import itertools
import json
import logging
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._logging._internal import trace_log
from torch.fx.experimental.proxy_tensor import make_fx

import tpbackend
from tests.support.programs import gather, randn, scatter
from tpbackend.graph import Refusal
from tpbackend.pipeline import records
from tpbackend.report import drawing
from tpbackend.report.rows import Call, Drawing

pytestmark = pytest.mark.usefixtures("fake_group")
AWKWARD = '<script src="x">&\x1b[2J'


class Page(HTMLParser):
    def __init__(self, report, path):
        super().__init__()
        self.tags, self.attributes, self.text, self.drawings = set(), set(), "", []
        report.save(path)
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)
        if tag == "svg":
            self.drawings.append([])
        if tag == "g":
            self.drawings[-1].append(dict(attributes)["class"])

    def handle_data(self, data):
        self.text += data


def optimized(layers=1):
    def program(x, w):
        for _ in range(layers):
            x = scatter(((gather(x) @ w) @ w).relu())
        return x

    tpbackend.optimize(make_fx(program, tracing_mode="fake")(randn(2, 4), randn(4, 4)))
    return tpbackend.last_report()


def test_all_three_forms_show_the_outcome_the_reason_the_fix_and_the_estimate(tmp_path):
    report = optimized()
    report.save(tmp_path / "report.json")
    data, page = json.loads((tmp_path / "report.json").read_text()), Page(report, tmp_path / "report.html")
    assert data["version"] == 1
    assert [(row["outcome"], row["bytes"]) for row in data["rows"]] == [("fused", 96), ("left", 96)]
    assert "about" in data["rows"][0]["estimate"]
    for text in (str(report), str(data), page.text):
        assert all(
            part in text
            for part in (data["rows"][0]["estimate"], "does not come directly", "comes from relu", "reduce_scatter")
        )
    before, after = ([style for style in styles if style != "other"] for styles in page.drawings)
    assert (before, after) == (["unfused", "matmul", "matmul", "unfused"], ["fused", "matmul", "unfused"])
    with pytest.raises(ValueError, match=r"end it in \.html or \.json"):
        report.save(tmp_path / "report.txt")


def test_users_text_stays_text_and_the_page_loads_nothing(tmp_path):
    report = optimized()
    ((_, record),) = report._drawings
    for key, location in record.locations.items():
        record.locations[key] = location._replace(module=f"a.{AWKWARD}", linear=AWKWARD, code=AWKWARD)
    texts = dict.fromkeys(("group", "module", "file", "code", "reason", "fix", "estimate"), AWKWARD)
    rows = tuple(dataclasses.replace(row, fused_with=(AWKWARD,), **texts) for row in report.rows)
    drawings = (Drawing(AWKWARD, record),)
    report = tpbackend.Report(rows, (Call(AWKWARD, "0", "plain", AWKWARD, True, 1),), (AWKWARD,), drawings)
    page = Page(report, tmp_path / "report.html")
    assert page.tags.isdisjoint({"script", "link", "img", "iframe"})
    assert page.attributes.isdisjoint({"src", "href", 'x"'})
    assert '<script src="x">&' in page.text
    assert "\x1b" not in str(report) + page.text
    assert json.loads(report.to_json())["rows"][0]["module"] == AWKWARD


def test_refusal_needs_no_fix():
    assert Refusal("a plugin's reason").fix == ""


def test_large_graph_is_counted_whole_and_drawn_in_part(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MOST_DRAWN", 14)
    report = optimized(5)
    page = Page(report, tmp_path / "report.html")
    assert sum(row.count for row in report.rows) == 10
    assert "goes on for 21 more nodes" in page.text
    assert page.drawings[0].count("matmul") == 2 * page.drawings[1].count("fused") == 4


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(["matmul", "move", "other"]), st.sets(st.integers(1, 6), max_size=3))))
def test_drawn_edges_lead_down_and_boxes_do_not_overlap(nodes):
    steps = [
        records.DrawnNode(str(at), role, role, [at - back for back in backs if back <= at], None, "")
        for at, (role, backs) in enumerate(nodes)
    ]
    boxes = drawing.boxes_of(steps)
    assert [step for step in steps if step.role == "matmul" and not any(box.nodes == [step] for box in boxes)] == []
    for box in boxes:
        box.width = 50
    for level in drawing.arrange(boxes):
        assert all(source.level == box.level - 1 for box in level for source in box.inputs)
        assert all(a.x + a.width / 2 < b.x - b.width / 2 for a, b in itertools.pairwise(level))


@pytest.mark.versions
def test_logs_show_each_passs_time_and_changes_and_the_trace_has_the_graphs():
    lines, traced = [], []
    logger, ours, theirs = logging.getLogger("tpbackend"), logging.Handler(), logging.Handler()
    ours.emit, theirs.emit = (lambda record: lines.append(record.getMessage())), traced.append
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(ours)
    trace_log.addHandler(theirs)
    try:
        optimized()
    finally:
        logger.setLevel(level)
        logger.removeHandler(ours)
        trace_log.removeHandler(theirs)
    by_pass = {line.partition(" took ")[0]: line for line in lines}
    assert all(part in by_pass["all_gather_matmul"] for part in (" ms on the ", "+1 all_gather_matmul", "-1 mm"))
    assert by_pass["matmul_reduce_scatter"].endswith("no change")
    graphs = {each.metadata["artifact"]["name"]: each.payload for each in traced if "artifact" in each.metadata}
    assert "all_gather_into_tensor" in graphs["tpbackend_inference_before"]
    assert "tpbackend.all_gather_matmul" in graphs["tpbackend_inference_after_all_gather_matmul"]
    assert "tpbackend.all_gather_matmul" in graphs["tpbackend_inference_after"]
