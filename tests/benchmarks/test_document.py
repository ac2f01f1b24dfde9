import pytest

from benchmarks import document
from benchmarks.harness import OURS, store
from benchmarks.report import headline


def test_the_pages_show_the_committed_results():
    for page, text in document.pages().items():
        assert page.read_text(encoding="utf-8") == text, page


def test_the_readme_shows_the_committed_results():
    table = headline.headline_table(document.committed_runs())
    assert table in document.README.read_text(encoding="utf-8")


def test_the_readme_spans_instruction_sets_and_names_the_fastest_peer():
    def run(dtype, **seconds):
        contenders = {name: {"seconds": x, "peer": True} for name, x in seconds.items()}
        contenders[OURS] = {"seconds": 1, "peer": False}
        row = {"work": "deformable convolution", "pass": "forward", "standard": True}
        rows = [row | {"contenders": contenders}]
        return {"machine": {"device": "cpu"}, "dtype": dtype, "judged": True, "rows": rows}

    runs = [
        run("float32", torchvision=12, OpenVINO=1.5),
        run("float32", torchvision=6, OpenVINO=2),
        run("bfloat16", torchvision=99),
    ]
    line = "| torchvision | 6.0–12× | – | 1.5–2.0× OpenVINO | – |"
    assert line in headline.headline_table(runs)


@pytest.fixture
def results(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "COMMITTED", tmp_path)
    return tmp_path


@pytest.mark.parametrize(("launches", "verdict"), [(80, "met"), (81, "**missed**")])
def test_host_costs_stand_among_the_goals(results, launches, verdict):
    costs = {
        OURS: {"seconds": 1e-3, "launches": launches, "waits": 0},
        "eager + torchvision": {"seconds": 9e-3, "launches": 2000, "waits": 1},
    }
    run = {"machine": {"hardware": "a processor", "versions": {}}, "card": "a card"}
    row = {"work": "tower", "pass": "forward", "contenders": costs}
    store.update(results / "host.json", "host", "tower, forward", run | row)
    (page,) = document.pages().values()
    figures = f"{launches} / 2,000 | 0 / 1 | 1,000 / 9,000 | 9.00× | 8×, 80 launches | {verdict} |"
    assert f"| `tower` | forward | eager + torchvision | {figures}" in page


def test_the_gpu_check_has_a_page_beside_its_results(results):
    tiles = {"default": {"seconds": 3e-6}, "16": {"seconds": 2e-6}, "32": {"mismatch": "off by 1"}}
    contents = {
        "checks": {"tests": {"card": "a card", "outcome": "cut off"}},
        "tests": {"tests": {"passed": 5, "mismatches": {"a": ""}, "errors": {"b": ""}}},
        "tiles": {"a case": tiles},
    }
    store.merge(results / "gpu.json", contents)
    page = document.pages()[results / "gpu.md"]
    assert "| tests | a card | cut off | – | 5 / 2 |" in page
    assert "| a case | 3.0 | 16 | 2.0 | 32 |" in page
