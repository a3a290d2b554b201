"""The page at /, in headless Chromium, against real servers."""

import contextlib
import itertools
import random
import re
import shutil

import httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import agents, models
from tests.support.layers import gather
from tests.support.servers import Command, Server, free_port
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

ON_LOOPBACK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
# [layer][expert] -> the RGBA at that cell's centre
CELLS = """(canvas, [layers, experts]) => {
    const { data, width, height } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const centres = (cells, side) => Array.from({ length: cells }, (_, i) => (i + 0.5) * side / cells | 0);
    const pixel = (x, y) => [...data.subarray(4 * (y * width + x), 4 * (y * width + x + 1))];
    return centres(layers, height).map((y) => centres(experts, width).map((x) => pixel(x, y)));
}"""
SHAPE = [2, 8]  # of the tiny Granite
CHAT = "**/v1/chat/completions"
CODE = ["Run:\n``", "`sh\nec", "ho '<i>hi</i>'", "\n  ls\n`", "``\nDone."]
DESKTOP = {"viewport": {"width": 1300, "height": 800}, "device_scale_factor": 2}
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=ON_LOOPBACK)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    scripts = [*agents.SCRIPTS, (["<markup>", MARKUP], models.END), (["<code>", *CODE], models.END)]
    folder = models.save_scripted(tmp_path_factory.mktemp("page"), scripts)
    models.edit_json(folder / "generation_config.json", top_k=1)
    poisoning = "{% if messages[-1].content == 'poison' %}<|poison|>{% endif %}"
    (template := folder / "other.jinja").write_text(poisoning + agents.TEMPLATE)
    options = f"--chat-template={template}", f"--served-model-name={MARKUP}", "--threads=1"
    with Server(folder, "--workers=2", *options) as server:
        yield server.ready()


@contextlib.contextmanager
def visit(browser, url, expected_failures=None, device=DESKTOP):
    """Fails on a request to another origin, and on any error but loads that fail as expected."""
    errors, urls = [], []
    with browser.new_context(**device, permissions=["clipboard-read", "clipboard-write"]) as context:
        context.on("request", lambda request: urls.append(request.url))
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.goto(url)
        yield page
    if expected_failures:
        errors = [one for one in errors if not re.match(f"Failed to load .*({expected_failures})", one)]
    assert not errors
    assert urls and all(one.startswith(url + "/") for one in urls)


def say(page, text):
    """The body that the page sent, once its answer has ended."""
    with page.expect_request(CHAT) as sent:
        page.get_by_label("Message").fill(text)
        page.keyboard.press("Enter")
    expect(page.locator(".assistant").last).to_have_attribute("aria-busy", "false")
    return sent.value.post_data_json


def lit(page):
    cells = page.locator("#lights").evaluate(CELLS, SHAPE)
    return [{expert for expert, (*_, alpha) in enumerate(layer) if alpha} for layer in cells]


def routes_of(server, sent):
    answer = server.http.post("/v1/chat/completions", json=sent | {"stream": False}).json()
    return [list(map(set, route)) for route in answer["choices"][0]["experts"]]


def vivid(page):
    """The cells that are not faded."""
    cells = page.locator("#cells").evaluate(CELLS, SHAPE)
    return {(y, x) for y, layer in enumerate(cells) for x, (*_, alpha) in enumerate(layer) if alpha == 255}


def cells_of(server, worker):
    census = server.http.get("/v1/experts").json()["experts"]
    return {(one["layer"], one["expert"]) for one in census if worker in one["workers"]}


def endless(route):
    route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def contents(sent):
    return [message["content"] for message in sent["messages"]]


def test_a_chat_lights_up_the_experts_of_each_token(browser, server):
    with visit(browser, server.url) as page:
        expect(page.locator("#shape")).to_have_text("2 layers \N{MULTIPLICATION SIGN} 8 experts")
        sent = say(page, "<stop>")
        expect(page.locator(".token")).to_have_text(["ok E", "N", "D!", " more"])
        routes = routes_of(server, sent)
        assert routes[0] != routes[1]
        for token, route in zip(page.locator(".token").all(), routes, strict=False):
            token.hover()
            wait_for(lambda route=route: lit(page) == route, 20)
        page.mouse.move(0, 0)
        wait_for(lambda: not any(lit(page)), 20)

        assert say(page, "<ask>")["messages"] == [
            {"role": "user", "content": "<stop>"},
            {"role": "assistant", "content": "ok END! more"},
            {"role": "user", "content": "<ask>"},
        ]
        expect(page.locator(".reasoning").last).to_have_text("Let me see.")
        expect(page.locator(".answer").last).to_have_text(re.compile(r"^One moment\."))
        expect(page.locator(".figure", has_text="First token").locator("b")).to_have_text(re.compile(r"\d"))
        page.get_by_role("button", name="New chat").click()
        assert len(say(page, "<turn>")["messages"]) == 1


def test_experts_light_up_as_tokens_arrive_and_stop_ends_the_generation(browser, server):
    with visit(browser, server.url) as page:
        page.route(CHAT, endless)
        page.get_by_label("Message").fill("hello")
        page.keyboard.press("Enter")
        wait_for(lambda: list(map(len, lit(page))) == [3, 3], 20)
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".assistant")).to_contain_text("stopped")
        wait_for(lambda: 'expertd_requests_total{status="499"}' in server.http.get("/metrics").text, 20)


def test_markup_stays_text_and_a_failure_is_shown(browser, server):
    with visit(browser, server.url, "500") as page:
        say(page, f"{MARKUP}<markup>")
        expect(page.locator(".user")).to_have_text(f"{MARKUP}<markup>")
        expect(page.locator(".answer")).to_have_text(MARKUP)
        expect(page.locator("#model")).to_have_text(MARKUP)
        assert page.locator("#turns :is(img, b), #model *").count() == 0

        say(page, "poison")
        expect(page.locator(".assistant .error")).to_contain_text("finite")
        expect(page.get_by_label("Message")).to_have_value("poison")
        assert len(say(page, "<turn>")["messages"]) == 3


@pytest.mark.parametrize("device", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_chat_that_outgrows_the_context_says_so_in_view_and_offers_a_new_one(browser, server, device):
    with visit(browser, server.url, "400", device) as page:
        say(page, "x" * 5000)
        expect(page.locator("#turns .error")).to_contain_text("Shorten it")
        say(page, "line\n" * 600 + "<turn>")
        expect(page.locator("#turns .error")).to_have_count(0)

        held = []
        page.route(CHAT, lambda route: held.append(route), times=1)
        page.get_by_label("Message").fill(question := "y" * 2000 + "<turn>")
        page.keyboard.press("Enter")
        wait_for(lambda: page.evaluate("turns.scrollTop = 0; scrollTo(0, 1e4)") or held)
        held[0].continue_()
        expect(page.locator("#turns .error")).to_have_text(
            re.compile(r"^This chat has outgrown the model's context")
        )
        expect(page.locator(".problem")).to_be_in_viewport(ratio=0.99)
        expect(page.locator(".user")).to_have_count(1)

        page.get_by_role("button", name="Start a new chat").press("Enter")
        expect(page.get_by_label("Message")).to_be_focused()
        with page.expect_request(CHAT) as sent:
            page.keyboard.press("Enter")
        assert contents(sent.value.post_data_json) == [question]
        expect(page.locator(".answer")).to_have_text("over")

        page.route(CHAT, endless)
        say(page, "z" * 2050)  # it fits, and its answer does not
        expect(page.locator("#turns .error")).to_contain_text("outgrown")
        expect(page.locator(".problem")).to_be_in_viewport(ratio=0.99)


def test_a_double_click_sends_once_and_the_model_sees_what_is_shown(browser, server):
    held = []
    with visit(browser, server.url) as page:
        box, stop = page.get_by_label("Message"), page.get_by_role("button", name="Stop")
        page.route(CHAT, lambda route: held.append(route))
        box.fill("<turn>")
        page.get_by_role("button", name="Send").dblclick()
        expect(stop).to_be_visible()
        wait_for(lambda: page.evaluate("0") or held)
        held.pop().continue_()
        expect(page.locator(".answer")).to_have_text("over")
        expect(stop).to_be_hidden()
        assert not held and "stopped" not in page.locator("#turns").inner_text()

        box.fill("never answered")
        press(page, "Enter", "x", "Tab")
        expect(stop).to_be_focused()
        page.keyboard.press("Enter")
        expect(box).to_be_focused()
        expect(box).to_have_value("never answered\n\nx")
        expect(page.locator("#turns > *")).to_have_text(["<turn>", re.compile("over")])

        page.unroute_all(behavior="ignoreErrors")
        assert contents(say(page, "<stop>")) == ["<turn>", "over", "<stop>"]
        expect(page.locator(".user")).to_have_text(["<turn>", "<stop>"])

        page.route(CHAT, lambda route: held.append(route))
        box.fill("left behind")
        page.keyboard.press("Enter")
        page.get_by_role("button", name="New chat").click()
        page.unroute_all(behavior="ignoreErrors")
        expect(box).to_have_value("")
        assert contents(say(page, "<turn>")) == ["<turn>"]
        expect(page.locator("#turns > *")).to_have_count(2)


def test_the_keyboard_reaches_cells_workers_and_tokens(browser, server):
    with visit(browser, server.url) as page:
        expect(page.locator("#shape")).to_contain_text("2 layers")
        detail, picked = page.get_by_role("tooltip"), page.locator(".picked")
        press(page, "Tab", "Tab")
        expect(detail).to_contain_text("Layer 0, expert 0")
        press(page, "ArrowLeft", "ArrowUp", "ArrowRight", "ArrowRight", "ArrowDown", "ArrowDown")
        expect(detail).to_contain_text("Layer 1, expert 2")
        page.keyboard.press("End")
        expect(page.locator("#spoken")).to_contain_text("Layer 1, expert 7")

        page.keyboard.press("Tab")
        expect(detail).to_be_hidden()
        assert vivid(page) == cells_of(server, "worker-0")
        press(page, "ArrowRight", "Enter", "Tab")
        expect(page.locator("#worker-process")).to_have_text(re.compile(r"process \d+ on "))
        assert vivid(page) == cells_of(server, "worker-1")
        page.keyboard.press("Escape")
        assert len(vivid(page)) == 16

        say(page, "<turn>")
        routes = routes_of(server, say(page, "<stop>"))
        page.keyboard.press("Shift+Tab")
        expect(picked).to_have_text("ok E")
        page.keyboard.press("ArrowUp")
        expect(picked).to_have_text("over")
        press(page, "ArrowDown", "ArrowRight", "Enter", "Tab")
        expect(page.get_by_label("Message")).to_be_focused()
        expect(picked).to_have_text("N")
        wait_for(lambda: lit(page) == routes[1], 20)
        page.keyboard.press("Escape")
        wait_for(lambda: not any(lit(page)), 20)


def test_what_is_tapped_on_a_phone_stays_until_the_next_tap(browser, server):
    with visit(browser, server.url, device=PHONE) as page:
        expect(page.locator("#shape")).to_contain_text("2 layers")
        detail, grid, elsewhere = page.get_by_role("tooltip"), page.locator("#grid"), page.locator("h1")
        grid.tap(position={"x": grid.bounding_box()["width"] - 5, "y": 5})
        with page.expect_response("**/v1/cluster"):  # it outlasts a poll
            expect(detail).to_contain_text("Layer 0, expert 7")
        expect(detail).to_be_in_viewport(ratio=0.99)
        grid.tap(position={"x": 5, "y": grid.bounding_box()["height"] - 5})
        expect(detail).to_contain_text("Layer 1, expert 0")
        elsewhere.tap()
        expect(detail).to_be_hidden()

        routes = routes_of(server, say(page, "<stop>"))
        page.locator(".token").first.tap()
        wait_for(lambda: lit(page) == routes[0], 20)
        elsewhere.tap()
        wait_for(lambda: not any(lit(page)), 20)
        expect(page.locator(".picked")).to_have_count(0)

        page.locator(".worker").last.tap()
        assert vivid(page) == cells_of(server, "worker-1")
        page.locator(".worker").last.tap()
        assert len(vivid(page)) == 16
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]


def test_code_has_a_block_that_can_be_copied_and_the_model_sees_its_fences(browser, server):
    code = "echo '<i>hi</i>'\n  ls"
    with visit(browser, server.url, device=PHONE) as page:
        say(page, "<code>")
        assert page.locator(".answer pre").text_content() == code + "\n"
        assert "`" not in page.locator(".answer").text_content()
        expect(page.locator(".answer i")).to_have_count(0)
        expect(page.locator("pre .token").first).to_have_css("font-family", re.compile("monospace"))
        page.get_by_role("button", name="Copy").tap()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        assert page.evaluate("navigator.clipboard.readText()") == code

        page.evaluate("navigator.clipboard.writeText('').then(() => delete Clipboard.prototype.writeText)")
        page.locator(".code button").press("Enter")  # as over plain HTTP
        wait_for(lambda: page.evaluate("navigator.clipboard.readText()").strip() == code, 20)
        assert contents(say(page, "<turn>"))[1] == "".join(CODE)


def test_fences_are_found_however_tokens_split_them(browser, server):
    render = """async (pieces) => {
        const prose = new (await import("./static/prose.js")).Prose("");
        for (const text of pieces) prose.add({ text });
        prose.endLine();
        const blocks = [...prose.root.querySelectorAll(".code")];
        for (const block of blocks) block.replaceWith(`[${block.querySelector("code").textContent}]`);
        return prose.root.textContent;
    }"""
    cases = {
        "a\n```py\nb\n\n```\nc": "a\n[b\n\n]c",
        "```\nnever closed": "[never closed]",
        "````md\n```\nb\n```\n````": "[```\nb\n```\n]",
        "~~~\r\n```\r\n~~~\r\n": "[```\r\n]",
        "1. a\n   ```\n   b\n     c\n   ```": "1. a\n[b\n  c\n]",
        "```\n    ```\n``` no\n```": "[    ```\n``` no\n]",
        "```inline``` and `b`\n``\n": "```inline``` and `b`\n``\n",
    }
    draws = random.Random(0)
    with visit(browser, server.url) as page:
        for text, expected in cases.items():
            for cuts in (0, 3, len(text) - 1):
                edges = [0, *sorted(draws.sample(range(1, len(text)), cuts)), len(text)]
                pieces = [text[start:end] for start, end in itertools.pairwise(edges)]
                assert page.evaluate(render, pieces) == expected, pieces


def test_a_reload_keeps_the_chat_of_its_tab(browser, server):
    with visit(browser, server.url) as page:
        routes = routes_of(server, say(page, "<stop>"))
        say(page, MARKUP + "<code>")
        before = page.locator("#turns").inner_html()
        page.route(CHAT, lambda _: None, times=1)
        page.get_by_label("Message").fill("on its way")
        with page.expect_request(CHAT):
            page.keyboard.press("Enter")
        page.reload()
        assert page.locator("#turns").inner_html() == before
        expect(page.get_by_label("Message")).to_have_value("on its way")
        page.locator(".token").first.hover()
        wait_for(lambda: lit(page) == routes[0], 20)
        history = ["<stop>", "ok END! more", MARKUP + "<code>", "".join(CODE), "<turn>"]
        assert contents(say(page, "<turn>")) == history

        page.evaluate("""() => {  // storage with room for the text, but not for the routes
            for (let n = 1 << 23; n; n >>= 1) try { sessionStorage[n] = "x".repeat(n) } catch {}
        }""")
        page.get_by_label("Message").fill(draft := "d" * 50)
        page.reload()
        expect(page.locator(".user")).to_have_text(history[::2])
        expect(page.get_by_label("Message")).to_have_value(draft)

        page.get_by_role("button", name="New chat").click()
        page.reload()
        expect(page.locator("#chat-hint")).to_be_visible()


def test_the_map_shows_where_each_expert_is(browser, server):
    census = server.http.get("/v1/experts").json()["experts"]
    with visit(browser, server.url) as page:
        page.get_by_role("radio", name="Worker").check()
        expect(page.locator("#legend span")).to_have_text(["worker-0", "worker-1"])
        cells = page.locator("#cells").evaluate(CELLS, SHAPE)
        pairs = {(*one["workers"], tuple(cells[one["layer"]][one["expert"]])) for one in census}
        assert len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values())) == 2

        box = page.locator("#grid").bounding_box()
        page.mouse.move(box["x"] + box["width"] - 3, box["y"] + box["height"] - 3)
        detail = re.compile(f"Layer 1, expert 7.*{census[-1]['workers'][0]}")
        expect(page.get_by_role("tooltip")).to_have_text(detail)


def test_a_hidden_tab_does_not_poll(browser, server):
    hide = """(value) => {
        Object.defineProperty(document, "hidden", { value, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    with visit(browser, server.url) as page:
        expect(page.locator("#shape")).to_contain_text("2 layers")
        page.evaluate(hide, True)
        polls = []
        page.on("request", lambda request: request.url.endswith("/v1/cluster") and polls.append(request))
        page.wait_for_timeout(4000)
        assert len(polls) <= 1  # one may have been on its way
        with page.expect_request("**/v1/cluster"):
            page.evaluate(hide, False)


def test_a_killed_worker_goes_and_returns(browser, server):
    victim = next(one for one in server.http.get("/v1/cluster").json()["workers"] if one["id"] == "worker-1")
    with visit(browser, server.url, "503") as page:
        states = page.locator(".worker .state")
        expect(states).to_have_text(["ready", "ready"])
        page.get_by_role("radio", name="Worker").check()
        server.process.suspend()  # or it might replace the worker between two polls
        try:
            psutil.Process(victim["pid"]).kill()
            expect(states).to_have_text(["ready", "lost"])
            expect(page.locator("#legend span")).to_have_text(["worker-0"])
        finally:
            server.process.resume()
        expect(states).to_have_text(["ready", "ready"])
        expect(page.locator("#legend span")).to_have_text(["worker-0", "worker-1"])
        say(page, "<turn>")
        expect(page.locator(".answer")).to_have_text("over")


def test_it_asks_for_the_key(browser, agent):
    with visit(browser, agent.url, "401") as page:
        expect(page.get_by_role("dialog")).to_be_visible()
        expect(page.get_by_text("That key is wrong")).to_be_hidden()
        page.get_by_label("API key").fill("🦊")
        page.keyboard.press("Enter")
        expect(page.get_by_text("That key is wrong")).to_be_visible()
        page.get_by_label("API key").fill(agents.KEY)
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_text(agents.NAME)

        page.reload()
        say(page, "<turn>")
        expect(page.locator(".answer")).to_have_text("over")
        assert page.evaluate("localStorage.length") == 0


def test_it_follows_one_port_through_a_model_without_a_template_and_then_single_layers(browser, tmp_path):
    plain, port = models.save_scripted(tmp_path / "plain"), free_port()
    (plain / "chat_template.jinja").unlink()
    (layers := tmp_path / "layers").mkdir()
    with (
        Server(plain, "--workers=0", "--threads=1", port=port) as first,
        visit(browser, first.ready().url, "400|503|ERR_CONNECTION|ERR_EMPTY") as page,
    ):
        say(page, "<turn>")
        expect(page.locator(".assistant")).to_contain_text("no chat template")
        assert page.locator(".token").count()

        first.process.terminate()
        expect(page.locator("#state")).to_have_text("unreachable")
        first.process.wait(30)
        expect(page.locator("#worker-count")).to_have_text("state unknown")
        expect(page.locator(".worker .state")).to_have_text(["unknown"])
        say(page, "anyone?")
        expect(page.locator("#turns .error")).to_contain_text(
            "The server does not answer. It may have stopped"
        )
        expect(page.get_by_label("Message")).to_have_value("anyone?")
        assert "fetch" not in page.locator("body").inner_text()
        with Server(gather(layers), "--workers=0", "--threads=1", port=port) as second:
            count = 1 + second.ready().http.get("/v1/experts").json()["experts"][-1]["layer"]
            expect(page.locator("#shape")).to_contain_text(f"{count} layers")
            expect(page.locator("#state")).to_have_text("ready")
            expect(page.locator("#chat")).to_be_hidden()


def test_it_says_what_a_starting_server_waits_for(browser):
    url = f"http://127.0.0.1:{(port := free_port())}"

    def listens():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health/live", trust_env=False).is_success

    with Command("api", f"--port={port}", f"--router=127.0.0.1:{free_port()}"):
        wait_for(listens)
        with visit(browser, url, "503") as page:
            expect(page.locator("#notice")).to_contain_text("waiting for the router")
            expect(page.locator("#state")).to_have_text("not ready")
