"""YAML files as people save them, `extends`, overrides, and the limits."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_patches.balancers import AuxLossBalancer, IDBalancer, NoBalancer, SignBalancer
from megatron_patches.config import build_config, load_config
from megatron_patches.config.reader import (
    MAX_BYTES,
    MAX_DEPTH,
    MAX_FILES,
    apply_overrides,
    presets,
)
from megatron_patches.errors import UserError
from megatron_patches.runs.folder import dump_tree

PLAIN = "extends: tiny\nbalancer:\n  name: aux_loss\n  alpha: 1e-3\nrun:\n  dir: été\n  loads_every: 30000\n"
KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture
def load(tmp_path):
    def run(text, *overrides, name="my.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / name, overrides)

    return run


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n"),
        "\n\n---\n# a comment\n" + PLAIN.replace("\n", "  \n\n") + "...\n",
        PLAIN.rstrip(),
        PLAIN.upper().replace("ÉTÉ", "été"),
        PLAIN.replace("_", "-"),
        PLAIN.replace("1e-3", "'1E-3'").replace("30000", '"30000"'),
        PLAIN.replace("1e-3", ".001").replace("30000", "30_000"),
        PLAIN.replace("30000", "3e4"),
        PLAIN.replace("30000", "'030000'"),
        PLAIN + "megatron:\n  # lr: 1\n",
        '{"extends": ["tiny"], "balancer": {"name": "aux_loss", "alpha": 0.001},'
        ' "run": {"dir": "\\u00e9t\\u00e9", "loads_every": 30000}}',
    ],
)
def test_every_way_to_save_a_config_reads_the_same(load, text):
    config = load(text)
    assert config.balancer == AuxLossBalancer(alpha=0.001)
    assert (config.run.dir, config.run.loads_every, config.megatron["num_experts"]) == ("été", 30000, 768)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("balancr: id", "Unknown key 'balancr'. Did you mean 'balancer'"),
        ("balancer: quantil", "Did you mean 'quantile'"),
        ("balancer: {name: sign, ki: 1}", "Unknown key 'balancer.ki'"),
        ("balancer:\n# ki: 1", "balancer has no value"),
        ("balancer:\n  name:", "balancer has no value"),
        ("balancer: [id, sign]", "Unknown balancer"),
        ("balancer: {ki: -1}", "balancer.ki must be finite and not negative"),
        ("balancer: {kd: .nan}", "balancer.kd must be finite"),
        ("balancer: {kd: 1e999}", "balancer.kd must be finite"),
        ("balancer: {ki: '0,006'}", "balancer.ki must be a number"),
        ("balancer: {ki: true}", "balancer.ki must be a number"),
        ("balancer: {schedule: [{step: 5}]}", "balancer.schedule.scale is missing"),
        ("balancer: {schedule: [{step: 5, scale: 1}, {step: 5, scale: 0}]}", "rising order"),
        ("balancer: {name: none, schedule: [{step: 5, scale: 1}]}", "no gains"),
        ("run: {loads_every: 1.5}", "run.loads_every must be a whole number"),
        ("run: {loads_every: '+-1'}", "run.loads_every must be a number"),
        ("run: {loads_every: 0}", "run.loads_every must be at least 1"),
        ("run: {load_every: 1}", "Did you mean 'run.loads_every'"),
        ("run: runs/id", "run takes a mapping"),
        ("\nmegatron: {train_iters: 030000}", "line 2: YAML would misread 030000"),
        ("wandb: {name: 12:30}", "YAML would misread 12:30"),
        ("wandb: {name: no}", "wandb.name takes text"),
        ("wandb: {project: team/moe}", "a team goes in wandb.entity"),
        ("kernels: fast", "Unknown value for kernels"),
        ("train_iters: 5", "go under 'megatron:'"),
        ("balancer: id\nbalancer: sign", "line 2: found duplicate key balancer"),
        ("megatron: {num_layers: 1, Num-Layers: 2}", "duplicate key 'megatron.num_layers'"),
        ("run:\n\tdir: x", "line 2"),
        ("- id", "must hold a mapping"),
        ("balancer=id", "must hold a mapping"),
        ("balancer: id\n---\nbalancer: sign", "line 2"),
        ("run: {dir: !!python/object/apply:os.getcwd []}", "line 1"),
        ("run: {dir: é}".encode("latin-1"), "is not a YAML config"),
        ("extends: my.yaml", "cycle: my.yaml -> my.yaml"),
        ("extends: tinny", "Did you mean 'tiny'"),
        ("extends: other.yaml", "other.yaml does not exist"),
        ("extends: {a: b}", "'extends' takes"),
    ],
)
def test_mistakes_are_refused_by_name(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)


def test_limits(load, tmp_path):
    bomb = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
    for index in range(MAX_FILES):
        (tmp_path / f"{index}.yaml").write_text(f"extends: [{index + 1}.yaml, {index + 1}.yaml]")
    for text, message in [
        ("#" * (MAX_BYTES + 1), "limit of 1 MiB"),
        ("data: " + "[" * 100_000, f"limit of {MAX_DEPTH} levels"),
        ("data: [" + "a," * 60_000 + "]", "limit of 50000 values"),
        (bomb, "50000"),
        ("data: &self [*self]", "(?i)recursive"),
        ("extends: 0.yaml", f"more than {MAX_FILES} files"),
    ]:
        with pytest.raises(UserError, match=message):
            load(text)
    assert load("#" * MAX_BYTES).balancer == IDBalancer()


def test_extends_is_relative_to_the_file_and_later_files_win(load, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/a.yaml").write_text("extends: b\nbalancer: {ki: 1}\nrun: {window: 7}")
    (tmp_path / "parts/b.yaml").write_text("balancer: {ki: 2, kd: 3}\ndata: [0.5, x, 0.5, y]")
    (tmp_path / "c.yaml").write_text("run: {window: 8}\ndata: z")
    config = load("extends: [tiny, parts/a.yaml, c.yaml]", name="tiny.yaml")
    assert (config.balancer, config.run.window, config.data) == (IDBalancer(1, 3), 8, ["z"])
    assert load("extends: tiny", name="tiny.yaml").megatron["num_experts"] == 768


@pytest.mark.parametrize(
    ("overrides", "balancer"),
    [
        (["balancer=ID"], IDBalancer(ki=1)),
        (["balancer.kd=0", "balancer.kd=2"], IDBalancer(ki=1, kd=2)),
        (["balancer=sign"], SignBalancer()),
        (["balancer=sign", "balancer.rate=0.5"], SignBalancer(rate=0.5)),
        (["balancer.rate=0.5", "balancer=sign"], SignBalancer(rate=0.5)),
        (["balancer={name: sign, rate: 5e-1}"], SignBalancer(rate=0.5)),
        (["balancer=none"], NoBalancer()),
    ],
)
def test_another_balancer_starts_from_its_defaults_and_no_override_is_lost(load, overrides, balancer):
    assert load("balancer: {ki: 1}", *overrides).balancer == balancer


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["balancer"], "not of the form key=value"),
        (["balancer="], "balancer has no value"),
        (["megatron.seed="], "has no value"),
        (["balancer.kd=0", "balancer=sign"], "Unknown key 'balancer.kd'"),
        (["extends=tiny"], "only works inside a YAML file"),
        (["data=[a, b"], "data, line"),
        (["run.dir.x=1"], "run.dir takes a single value"),
    ],
)
def test_bad_overrides(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", overrides)


@pytest.mark.parametrize("name", ["007", "no", "run #1", "a: b", "1e5", "1.10", "a=b", "it's", "12:30", "é"])
def test_text_stays_as_typed_also_in_the_saved_config(load, name):
    config = load_config("tiny", [f"wandb.name={name}"])
    assert config.wandb.name == name
    assert load(dump_tree(config.to_tree())) == config


@pytest.mark.parametrize("preset", presets())
def test_a_saved_preset_reads_back(load, preset):
    config = load_config(preset)
    assert load(dump_tree(config.to_tree())) == config


def test_the_default_folder_follows_the_command():
    folders = [load_config("tiny", words).run.dir for words in ([], [], ["balancer=sign"], ["balancer.kd=0"])]
    assert folders[0] == folders[1] and len(set(folders)) == 3 and folders[2].startswith("runs/tiny-sign-")


def test_a_schedule_scales_the_gains_from_its_step_on(load):
    config = load("balancer: {ki: 1, kd: 2, schedule: [{step: 3, scale: 0.5}, {step: 5, scale: 0}]}")
    assert [config.balancer_at(step).kd for step in range(1, 7)] == [2, 2, 1, 1, 0, 0]


@pytest.mark.parametrize(
    "text",
    [
        f"wandb: {{api_key: {KEY}}}",
        f"wandb_api_key: {KEY}",
        f"wandb: {KEY}",
        f"wandb: {{key: '{KEY}}}",
        f"wandb: {{key: {KEY}, key: {KEY}}}",
        f"wandb:\n  key: {KEY}: x",
        f"wandb: {{name: '${{{KEY}'}}",
        "wandb: {name: '${oc.env:WANDB_API_KEY}'}",
        f"machine example.invalid\n  password {KEY}",
        f"WANDB_API_KEY={KEY}",
    ],
)
def test_an_api_key_is_refused_and_not_repeated(load, monkeypatch, text):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    with pytest.raises(UserError) as refusal:
        load(text)
    assert KEY[:16] not in str(refusal.value)


_KEYS = st.sampled_from(
    ["balancer", "name", "ki", "schedule", "step", "run", "dir", "window", "data", "wandb", "megatron"]
)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just("id"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
)


@given(
    st.dictionaries(_KEYS, _VALUES, max_size=2),
    st.lists(_KEYS, min_size=1, max_size=3),
    st.text("[]{}:,a1 &*!"),
)
def test_any_input_gives_a_config_that_reads_back_or_a_plain_refusal(tree, path, text):
    for override in ([], [f"{'.'.join(path)}={text}"]):
        try:
            config = build_config(apply_overrides(tree, override))
        except UserError as error:
            assert str(error)
        else:
            assert repr(build_config(config.to_tree())) == repr(config)
