"""Every command in the README and the manual runs, and the pages agree with the program and each other."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "examples/README.md")]
PAGES += sorted((ROOT / "docs").rglob("*.md"))

# Commands that need the checkout, or minutes, are run by the file named here, where the text beside it shows that.
ELSEWHERE = {
    r"make demo|make build": (".ci/run", "make demo"),
    r"make test": (".ci/run", "make test"),
    r"make lint": (".ci/run", "make lint"),
    r"make gpu-check": (".ci/run", "make gpu-check"),
    r"dist/gpu-check/run\.sh": (".ci/run", "dist/gpu-check/run.sh"),
    r'python examples/.*|export PATH=".*': ("python/tests/test_examples.py", "examples/README.md"),
    r".*~/\.local/.*|pip install tensorferry-.*": ("scripts/check-install.sh", "from-the-manual.sh"),
    r"go install .*|export GOPRIVATE=.*|git config .*": ("scripts/check-install.sh", 'go install "$module'),
    r"pip install ('git\+.*|\./python)": ("scripts/check-install.sh", "#subdirectory=python"),
    r"sudo apt-get install .*": ("scripts/install-deps.sh", "libzmq3-dev"),
    r"tensorferry bench soak --duration 30s .*": ("internal/e2e/soak_test.go", "--duration 30s"),
    r"tensorferry bench link .*": ("internal/e2e/bench_link_test.go", "bench link --size"),
    # CI runs fewer seeds, and the fuzz targets on their seeds alone. The costs are for `make test-thorough`.
    r"go test \./internal/graph/runtime -seeds \d+": ("internal/graph/runtime/model_test.go", '"seeds"'),
    r"go test \./internal/e2e -run TestCostsGrowLinearly .*": (
        "internal/e2e/growth_test.go",
        "TestCostsGrowLinearly",
    ),
    r"scripts/fuzz\.sh.*": ("scripts/fuzz.sh", "-fuzz"),
}

# A page runs in namespaces of its own, so that its ports, names and folders are as it gives them, and all that it starts ends.
SANDBOX = ["unshare", "--user", "--map-root-user"] * (os.geteuid() != 0) or ["unshare"]
SANDBOX += ["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
PRELUDE = r"""
set -eu
ip link set lo up
mount -t tmpfs none /var/lib
echo "127.0.0.1 localhost head.example $(uname -n)" > hosts
mount --bind hosts /etc/hosts
until_interrupted() { timeout --preserve-status -s INT 1 "$@"; }
"""


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = (re.sub(r"(^|\s+)#.*", "", line) for block in blocks(page, "sh") for line in block.splitlines())
    return list(filter(None, lines))


def is_run_elsewhere(command):
    for pattern, (path, text) in ELSEWHERE.items():
        if re.fullmatch(pattern, command):
            assert text in (ROOT / path).read_text(), f"{path} no longer runs `{command}`"
            return True
    return False


@pytest.fixture
def sandbox(program, safetensors, tmp_path):
    """Returns a function that runs commands among the files that the pages speak of."""
    from safetensors.numpy import save_file

    if (
        not shutil.which("curl")
        or subprocess.run([*SANDBOX, "ip", "link"], capture_output=True, check=False).returncode
    ):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("it needs curl, ip and namespaces")
    save_file({"name": np.arange(6, dtype=np.float32)}, tmp_path / "model.safetensors")
    save_file({"x": np.arange(3)}, tmp_path / "in.safetensors")
    (tmp_path / "gpt2").mkdir()
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "gpt2")
    (tmp_path / "gpt2/config.json").write_text('{"model_type": "gpt2"}')
    env = {
        **os.environ,
        "PATH": f"{Path(program).parent}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "TENSORFERRY_DIR": str(tmp_path / "run"),
        "TENSORFERRY_DEVICE": "cpu",
        "TENSORFERRY_SEGMENT": "4MiB",
    }

    def run(lines):
        if not any("--name a" in line for line in lines):
            lines = ["tensorferry worker --name a &", "tensorferry worker --name b &", *lines]
        lines = [f"until_interrupted {line}" if "--follow" in line else line for line in lines]
        background = sum(line.endswith("&") for line in lines)
        script = "\n".join(
            [PRELUDE, "set -x", *lines, "sleep 0.3", f"test $(jobs -r | wc -l) = {background}"]
        )
        with open(tmp_path / "log", "w+") as log:
            status = subprocess.call(
                [*SANDBOX, "bash", "-c", script], cwd=tmp_path, env=env, stdout=log, stderr=log, timeout=120
            )
            assert status == 0, (tmp_path / "log").read_text()[-4000:]
        return (tmp_path / "log").read_text()

    return run


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=name_of)
def test_every_command_runs(page, sandbox, tmp_path):
    for block in blocks(page, "yaml") + blocks(page, "python"):
        if named := re.match(r"# (\w+\.\w+)\n", block):
            (tmp_path / named[1]).write_text(block)
    if lines := [command for command in commands(page) if not is_run_elsewhere(command)]:
        sandbox(lines)
    for copy in {"out.safetensors", "copy.safetensors"} & set(
        re.findall(r"get .* -o (\S+)", "\n".join(lines))
    ):
        assert (tmp_path / copy).read_bytes()[-24:] == (tmp_path / "model.safetensors").read_bytes()[-24:]


def test_the_python_of_the_readme_runs(sandbox, torch, tmp_path):
    first, second = blocks(ROOT / "README.md", "python")
    (tmp_path / "first.py").write_text(first)
    (tmp_path / "second.py").write_text(second + "\nprint(ids.tolist(), sorted(tensors))")
    log = sandbox(["python first.py", "python second.py"])
    assert "7 torch.Size([8, 64])" in log
    assert "[1, 2, 3] ['hidden', 'ids']" in log


# Transformers is not among the tests' packages. This module returns what the page passes to it.
TRANSFORMERS = """
class AutoConfig:
    def for_model(model_type):
        return model_type
class GPT2LMHeadModel:
    def from_pretrained(path, config, state_dict):
        return config, state_dict
"""


def test_the_python_of_the_weights_page_runs(sandbox, torch, tmp_path):
    code = "".join(blocks(ROOT / "docs/guides/weights.md", "python")).replace("cuda:0", "cpu")
    head = "import tensorferry\na, b = map(tensorferry.connect, 'ab')\n"
    tail = "print(state['name'].sum(), model[0], model[1]['name'].sum())"
    (tmp_path / "page.py").write_text(head + code + tail)
    (tmp_path / "transformers.py").write_text(TRANSFORMERS)
    assert "tensor(15.) gpt2 tensor(15.)" in sandbox(["python page.py"])


def test_the_weights_page_recomputes_the_hash_of_a_checkpoint(sandbox):
    log = sandbox(commands(ROOT / "docs/guides/weights.md"))
    printed = re.findall(r"hash=([0-9a-f]{64})", log)[-1]
    assert f"{printed}  -" in log


def test_the_go_of_the_manual_compiles(tmp_path):
    module, source = "github.com/tensorferry/tensorferry", ROOT / "examples/manual/manual.go"
    code = f"""package manual
import ("context"; "fmt"; "time"; "{module}/client"; "{module}/tensor"; "{module}/worker")
var (ctx context.Context; a, b, c *client.Client; decrement func(tensor.Tensor) tensor.Tensor)
"""
    for block in (block for page in PAGES for block in blocks(page, "go")):
        code += f"func _() (err error) {{ {{\n{block}\n_ = err\n}}; return }}\n"
    (tmp_path / "manual.go").write_text(code)
    (tmp_path / "overlay").write_text(f'{{"Replace": {{"{source}": "{tmp_path}/manual.go"}}}}')
    subprocess.run(
        ["go", "build", "-overlay", tmp_path / "overlay", "./examples/manual"], cwd=ROOT, check=True
    )


def usages(program, *command):
    text = subprocess.check_output([program, *command, "--help"], text=True)
    yield command, set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", text.split("Flags:", 1)[1], re.MULTILINE))
    if "Available Commands:" in text:
        for name in re.findall(
            r"^  (\w+)", text.split("Available Commands:")[1].split("\n\n")[0], re.MULTILINE
        ):
            if name not in ("help", "completion"):
                yield from usages(program, *command, name)


def test_the_manual_has_every_command_and_flag_and_no_other(program):
    manual, offered = "\n".join(page.read_text() for page in PAGES), dict(usages(program))
    flags = set().union(*offered.values())
    assert [command for command in offered if " ".join(command) not in manual] == []
    assert {
        flag for flag in flags - {"--help"} if flag not in manual and f"| `{flag[2:]}`" not in manual
    } == set()
    of_other_programs = {"--check", "--global", "--retry", "--retry-connrefused", "--strip-components"}
    of_other_programs.add("--auto-compaction-retention")  # etcd's
    of_other_programs |= {"--cacert", "--data-binary"}  # curl's
    of_other_programs.add("--kv-transfer-config")  # vLLM's
    of_other_programs |= {
        "--map-root-user",
        "--kill",
        "--prompt",
    }  # those of unshare, of ss and of an example
    mentioned = set(re.findall(r"(?<![\w-])--[a-z][\w-]+", manual)) - {"--unix"}  # an arrow of a diagram
    assert mentioned - flags - of_other_programs == set()


def anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)
    }


def test_every_link_leads_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name_of(page)}: {path}#{anchor}")
    assert broken == []
    readme = PAGES[0].read_text()
    assert [name_of(page) for page in PAGES[1:] if f"({name_of(page)})" not in readme] == []
