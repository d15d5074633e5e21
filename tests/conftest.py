import copy
import hashlib
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import hypothesis
import jax
import numpy as np
import pytest
from tiny import chat_server, write_model

from dpjax import cli, compiler, lm, text
from dpjax.io.cache import cache_folder
from dpjax.privacy import secure_keys
from dpjax.sweep import devices, engine, running

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--optimise", action="store_true", help="compile as users do")


def pytest_configure(config):
    """Two devices, and a cache that all test runs share. Collecting the tests starts JAX."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores it
    if not config.getoption("--optimise"):  # most tests' time is compiling, and this saves half
        quick = ["--xla_backend_optimization_level=0"]
        if compiler.jaxlib_release() < (0, 11, 1):  # later ones abort on this flag
            quick.append("--xla_cpu_use_fusion_emitters=false")
        if os.environ.get("XLA_FLAGS", "") in ("", compiler.FLAG):  # the user has set none
            os.environ["XLA_FLAGS"] = " ".join([*quick, *os.environ.get("XLA_FLAGS", "").split()])
    compiled = {
        "jax_compilation_cache_dir": str(config.cache.mkdir(devices.processor())),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_enable_xla_caches": "none",
    }
    for name, value in compiled.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    devices.configure(cpu_devices=2)


@pytest.fixture
def float32_products():
    """For comparisons with exact references: a GPU would round a product's inputs to TF32."""
    with jax.default_matmul_precision("highest"):
        yield


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session", autouse=True)
def _not_the_users_folders(tmp_path_factory):
    os.environ.setdefault("HF_HOME", str(cache_folder().parent / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["WANDB_DATA_DIR"] = str(tmp_path_factory.mktemp("wandb"))


@pytest.fixture(scope="session", autouse=True)
def _hydra_composes_each_config_once():
    """Composing is most of a small command's time, and depends on the words and YAML alone."""
    compose, made = engine._compose, {}

    def cached(overrides):
        key = tuple(overrides)
        if "searchpath=['file://" in key[-1]:
            folder = Path(key[-1].partition("file://")[2].removesuffix("']"))
            files = sorted(filter(Path.is_file, folder.glob("**/*.yaml")))
            key = key[:-1], *((file.relative_to(folder), file.read_bytes()) for file in files)
        if key not in made:
            made[key] = compose(overrides)
        return copy.deepcopy(made[key])

    engine._compose = cached


_tests_run = itertools.count()
_lasting_modules = set()  # the names of those that are known not to be temporary


@pytest.fixture(autouse=True)
def _room_for_programs():
    """Each compiled program maps memory, and XLA crashes at Linux's limit of 65,530 maps."""
    yield
    maps = Path("/proc/self/maps")
    if next(_tests_run) % 10 == 0 and maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def forget_users_modules(tmp_path_factory):
    """Make the next command import the tests' temporary modules afresh, as a new process would."""

    def forget():
        temporary = str(tmp_path_factory.getbasetemp())
        for name in sys.modules.keys() - _lasting_modules:
            spec = getattr(sys.modules[name], "__dict__", {}).get("__spec__")
            if spec and str(spec.origin).startswith(temporary):
                del sys.modules[name]
            elif spec and spec.origin:
                _lasting_modules.add(name)

    yield forget
    forget()


@pytest.fixture
def dpjax(tmp_path, monkeypatch, capsys, forget_users_modules):
    """The command, run in this process in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def run(*words):
        capsys.readouterr()
        forget_users_modules()
        status = cli.main([str(word) for word in words])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def strong_key(request, monkeypatch):
    """Like `fresh_key`, but each test gets the same keys on every run."""
    monkeypatch.setattr(secure_keys, "_process_secret", lambda _: "")
    numbers = itertools.count()

    def make():
        digest = hashlib.sha256(f"{request.node.name} {next(numbers)}".encode()).digest()
        return secure_keys.wrap(np.frombuffer(digest, np.uint32))

    return make


@pytest.fixture
def toy_dir(tmp_path, monkeypatch):
    """A user's own folder of experiments, which a test may edit."""
    # Each command imports it afresh, so JAX may keep what it has compiled of dpjax.
    monkeypatch.setattr(running, "forget_traces", lambda: None)
    return Path(shutil.copytree(Path(__file__).parent / "toy", tmp_path / "my toy"))


@pytest.fixture
def toy(dpjax, toy_dir):
    def run(*words, experiment="toy", out="out", wandb="disabled"):
        common = [f"experiment={experiment}", f"out={out}", f"wandb.mode={wandb}"]
        return dpjax("run", "--config-dir", toy_dir, *common, *words)

    return run


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def vocabulary_or_skip():
    """Skips only if the hub does not deliver the files. Any fault in loading them is a failure."""
    import huggingface_hub as hub  # after HF_HOME is set

    def load(name):
        for file in ("tokenizer.json", "model.safetensors"):
            try:
                if not hub.try_to_load_from_cache(name, file):
                    hub.hf_hub_download(name, file)
            except (hub.errors.LocalEntryNotFoundError, hub.errors.HfHubHTTPError) as error:
                pytest.skip(f"cannot fetch {file} of {name}: {error}")
        return text.load_vocabulary(name)

    return load


@pytest.fixture(scope="session")
def smol(vocabulary_or_skip):
    """The default model's vocabulary, where the model can be had."""
    return vocabulary_or_skip(lm.DEFAULT_MODEL)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with chat_server() as started:
        yield started
