import json
import re
import shutil

from runner.report import compare
from runner.run_folder.sweep import SweepFolder, TrialEntry


def page_data(*folders):
    return json.loads(re.search('id="runs">(.*?)</script>', compare(*folders).to_html())[1])


def test_a_thinned_curve_keeps_its_ends_and_extremes(runs, tmp_path):
    run = shutil.copytree(runs[0], tmp_path / "long")
    losses = {step: {1234: 90.0, 3217: 0.01}.get(step, 2.0) for step in range(1, 5001)}
    records = [{"step": n, "seconds": n, "kind": "train", "loss": x} for n, x in losses.items()]
    (run / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    curve = page_data(run)[0]["curves"]["train: loss"]
    assert {1, 1234, 3217, 5000} < set(curve["step"]) and len(curve["step"]) <= 202
    assert curve["value"] == [losses[step] for step in sorted(curve["step"])]


def test_each_definition_of_a_score_has_its_own_curve(runs, tmp_path):
    manifest = json.loads((runs[0] / "run.json").read_text())
    name = manifest["scores"]["main"]
    manifest["scores"]["definitions"] = {name: 7}
    (shutil.copytree(runs[0], tmp_path / "new") / "run.json").write_text(json.dumps(manifest))
    old, new = (set(each["curves"]) for each in page_data(runs[0], tmp_path / "new"))
    assert new - old == {f"validation: {name} (definition 7)"} and f"validation: {name}" not in old


def test_outputs_stand_only_beside_their_own_sources(runs, page, tmp_path):
    def show(*changed):
        other = shutil.copytree(runs[2], tmp_path / "-".join(changed))
        for path in other.glob("assets/outputs/*.json"):
            kept = json.loads(path.read_text())
            for series in changed:
                kept["inputs"][series] = ["other words"] * len(kept["inputs"][series])
            path.write_text(json.dumps(kept))
        file = other.with_suffix(".html")
        file.write_text(compare(runs[0], other).to_html(), encoding="utf-8")
        page.goto(file.as_uri())

    show("source", "target")
    assert page.is_visible("#no-outputs") and not page.is_visible("#outputs")
    show("source")
    heading = page.locator("#outputs th").all_inner_texts()
    assert heading[1:4] == [f"{runs[0].name} read: source", "target", "source read: source"]
    assert page.locator("#outputs td").nth(3).inner_text() == "other words"


def test_a_page_of_trials_that_have_not_run(page, markup, tmp_path):
    SweepFolder(tmp_path).write([TrialEntry("a", {}), TrialEntry("b", {}, "failed", markup)])
    (tmp_path / "report.html").write_text(compare(tmp_path).to_html(), encoding="utf-8")
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator(".remark").all_inner_texts() == ["a: it has not started", f"b: {markup}"]


def test_in_a_browser(runs, markup, page, tmp_path):
    file, requests = tmp_path / "report.html", []
    file.write_text(compare(*runs).to_html(), encoding="utf-8")
    page.on("request", lambda request: requests.append(request.url))
    page.goto(file.as_uri())

    names = page.locator("#table td:first-child")
    assert names.all_inner_texts() == [f"{runs[0].name} +1", "slow1 +1"]
    page.get_by_role("button", name="adam.lr").click()
    assert names.first.inner_text() == "slow1 +1"

    page.select_option("#curve", "train: loss")
    for plot in "#by-step", "#by-time":
        assert page.locator(f"{plot} .scatterlayer .trace").count() == 4
    assert page.evaluate("byId('by-step').data[0].x") == [4, 8, 12, 16, 20]
    page.evaluate("Plotly.Fx.hover('by-step', [{curveNumber: 0, pointNumber: 1}])")
    assert runs[0].name in page.locator("#by-step .hovertext").text_content()

    assert "adam.lr\t0.02\t0.0001" in page.inner_text("#differences")
    assert page.locator("#outputs tr").count() == 11
    assert markup in page.inner_text("#outputs")
    assert (
        page.evaluate("marked('a b a c', 'b a').innerHTML") == "a b <mark>a</mark> <mark>c</mark>"
    )
    page.select_option("#right", index=0)
    page.check("#different")
    assert page.locator("#outputs tr").count() == 1

    sources = (runs[0].parent.parent / "test.src").read_text().splitlines()
    example = next(n for n, line in enumerate(sources) if markup in line)
    page.select_option("#example", index=example)
    assert page.locator("#maps .hm image").count() == 2
    ticks = page.locator("#maps > div").first.locator(".ytick text").all_text_contents()
    assert ticks == [*sources[example].split(), "</s>"]

    buttons = page.locator(".modebar-btn").evaluate_all("all => all.map(x => x.dataset.title)")
    assert "Zoom" in buttons and not re.search("share|cloud|studio", " ".join(buttons), re.I)
    assert not page.locator("img, [onload]").count()
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [file.as_uri()]
