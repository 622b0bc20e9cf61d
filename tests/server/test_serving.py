import socket
import threading

import pytest
import uvicorn

from runner.cli import main
from runner.server import Limits, create_app

MARKUP = "<svg/onload=alert(1)>"


@pytest.fixture
def address(project):
    for file in [*project.folder.glob("*.src"), *project.folder.glob("*.tgt")]:
        file.write_text(file.read_text().replace("a", MARKUP))
    project.experiment(f'name="{MARKUP}"', "epochs=12", "validation_period=200").train()
    app = create_app("out", limits=Limits(max_length=100))
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        server.should_exit = True
        thread.join()


def test_the_page_in_a_browser(address, page):
    page.goto(address)
    page.get_by_label("source").fill(f"{MARKUP} {MARKUP} {MARKUP}\nb c\n")
    assert page.inner_text("h1") == MARKUP
    page.get_by_role("button", name="Run").click()
    page.wait_for_selector("#answers td")
    cells = page.locator("#answers td").all_inner_texts()
    assert len(cells) == 4 and MARKUP in cells[1] and not page.locator("svg").count()
    page.get_by_label("source").fill("b" * 101)
    page.get_by_role("button", name="Run").click()
    assert "source[0]: its length is 101" in page.wait_for_selector(".error").inner_text()


def test_a_port_that_is_taken(reverser, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", str(reverser), "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen at 127.0.0.1" in capsys.readouterr().err
