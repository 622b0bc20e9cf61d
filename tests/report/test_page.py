from runner.report import compare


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

    assert not page.locator("img, [onload]").count()
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [file.as_uri()]
