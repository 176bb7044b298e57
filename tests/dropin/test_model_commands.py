"""`--model`, in `warploom info`, `precompile` and `tune`."""

import re

import pytest
import torch
import transformers

from tests.dropin import sweep
from tests.dropin.inputs import run_python
from tests.dropin.models import FAMILIES, SIZES, tokens
from tests.dropin.test_bundle import command, compiled, folder  # noqa: F401
from tests.dropin.test_model_routes import gemma3
from warploom.interface import dispatch, targets
from warploom.store import bundle, cache
from warploom.tuner import search

pytestmark = pytest.mark.filterwarnings(
    "ignore:the model reads its mask", "ignore:warploom starts a document"
)


@pytest.fixture
def saved(tmp_path):
    def save(family, **sizes):
        config = family if not isinstance(family, str) else transformers.AutoConfig.for_model(family, **sizes)
        config.save_pretrained(tmp_path / "model")
        return tmp_path / "model"

    return save


def report(path, capsys, more=""):
    assert command(f"info {more} --model", path) == 0
    return capsys.readouterr().out.partition("in bf16 or fp16, ")[2].partition("\n\n")[0].splitlines()


def test_info_answers_for_each_kind_of_layer_without_any_weights(saved, capsys):
    """One of its matrices alone would take 16 TiB."""
    sizes = SIZES | FAMILIES["gemma4_text"] | {"global_head_dim": 520, "num_kv_shared_layers": 0}
    path = saved("gemma4_text", **sizes | {"num_hidden_layers": 4, "vocab_size_per_layer_input": 2**38})
    why = "all calls take the reference path, since q has head dim 520, and the kernels take up to 512"
    assert report(path / "config.json", capsys) == [
        "Gemma4ForCausalLM:",
        "  2 x Gemma4TextAttention: heads 4/2, head dim 8, window of 5 keys",
        "    training: every call goes to a kernel",
        "    generation: every call goes to a kernel",
        "  2 x Gemma4TextAttention: heads 4/2, head dim 520, causal",
        f"    training: {why}",
        f"    generation: {why}",
    ]


def test_a_model_with_its_own_attention_has_nothing_to_compile(saved, capsys):
    path = saved("bloom", vocab_size=64, n_layer=2)
    assert "attention code of its own" in report(path, capsys)[2]
    for name in "precompile", "tune":
        with pytest.raises(SystemExit, match=f"warploom {name}: .*no.* kernel"):
            command(f"{name} --arch h100 --model", path)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("deepseek_v4", "heads 64/1, head dim 512, sinks, its own mask"),
        ("gemma3", "SiglipAttention: heads 12/12, head dim 64"),
        ("gemma4", "head dim 512, causal"),
        ("clip", "CLIPAttention: heads 8/8, head dim 64, causal"),
        ("paligemma", "SiglipAttention"),
        ("pixtral", "PixtralAttention"),
        ("qwen2_vl", "judged by its sizes alone"),
        ("t5", "causal, a bias, dropout"),
        ("whisper", "generation: every call"),
        ("zaya", "generation: every call"),
    ],
)
def test_a_model_of_its_real_width_reaches_the_kernels(family, expected, saved, capsys):
    small = {"pixtral": {"image_size": 64}, "qwen2_vl": {"text_config": {"num_hidden_layers": 2}}}
    small |= {"deepseek_v4": {"num_hidden_layers": 4}, "zaya": {"num_hidden_layers": 2}}
    text = "\n".join(report(saved(family, **small.get(family, {})), capsys))
    assert expected in text
    assert "every call goes to a kernel" in text
    assert not re.search("reference path|Left out|unknown", text)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no config.json"),
        ("{", "cannot read the configuration"),
        ("[]", "cannot read the configuration"),
        ('{"model_type": "ours"}', "ours"),
        ('{"model_type": "ours", "auto_map": {"AutoConfig": "code.Config"}}', "custom code"),
        ('{"model_type": "gpt_neo"}', "table of its own attention classes"),
    ],
)
def test_a_bad_model_is_named(content, message, tmp_path):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(SystemExit, match=f"warploom info: --model: .*{message}"):
        command("info --model", tmp_path)


@pytest.mark.parametrize(
    "flag", ["--dims 128", "--masks causal", "--layouts dense", "--groups 1", "--features bias"]
)
def test_a_flag_that_the_model_decides_is_refused(flag, capsys):
    with pytest.raises(SystemExit):
        command(f"precompile --model ./absent {flag}")
    assert re.search(f"argument {flag.split()[0]}: .*not allowed with --model", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("more", "sizes"),
    [
        ("", "length 2048, heads 4/2"),
        pytest.param("--length 8192 --heads 2/1", "length 8192, heads 2/1", marks=pytest.mark.wide),
    ],
)
def test_tune_takes_the_models_kernels_and_sizes(more, sizes, saved, tmp_path, monkeypatch):
    jobs, changes = [], {"head_dim": 64, "max_position_embeddings": 2048}
    monkeypatch.setattr(search, "tune", lambda given, *_: jobs.extend(given) or [])
    path = saved("gemma2", **SIZES | FAMILIES["gemma2"] | changes)
    command(f"tune --arch h100 --passes backward {more} --table", tmp_path / "table.json", "--model", path)
    kernels = {(job.spec.qk_dim, job.spec.softcap, job.spec.mask, job.spec.ragged) for job in jobs}
    assert kernels == {(64, True, mask, ragged) for mask in ("causal", "window") for ragged in (False, True)}
    assert len(jobs) == 4
    assert all(job.sizes.endswith(sizes) for job in jobs)


def test_pages_take_the_models_groups(saved, capsys):
    path = saved("llama", **SIZES | {"num_hidden_layers": 1, "head_dim": 64})
    assert command("info --arch h100 --page-sizes 16 --features deterministic --model", path) == 0
    printed = capsys.readouterr().out
    assert set(re.findall(r"serving\w*?(_pack\d+)?_page16", printed)) == {"_pack2"}
    assert re.search(r"backward\w+deterministic", printed)


def use(model, length, batch, compiles=False):
    """As a trainer and a chat program would, at sizes that the command did not try."""
    ids, index, extra = tokens(batch, length), torch.arange(length), {}
    left = (index >= torch.arange(batch)[:, None] % 3).long()
    batches = [{}, {"attention_mask": left}, {"attention_mask": left.flip(1)}]
    if model.config.is_encoder_decoder:
        extra = {"decoder_input_ids": ids[:, :5]}
    elif "vision_config" in model.config.sub_configs:
        batches += [each | {"token_type_ids": (index // 4 % 2).expand(batch, -1)} for each in batches]
    prompts = list(batches)
    if not extra:
        batches.append({"position_ids": (index % 7).expand(batch, -1)})
    run = torch.compile(model, fullgraph=True, backend="eager") if compiles else model
    for inputs in batches:
        model.train()
        run(ids, **inputs, **extra, use_cache=False).logits.sum().backward()
        with torch.no_grad():
            model.eval()(ids, **inputs, **extra)
    for inputs in prompts:
        for kind in ["dynamic", "static"][: 1 + model._can_compile_fullgraph]:
            options = {"cache_implementation": kind, "decoder_start_token_id": 1, "eos_token_id": None}
            model.generate(ids, **inputs, **options, max_new_tokens=3, do_sample=False)


def built(family):
    if family == "t5":
        config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
        return transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="warploom")
    return gemma3() if family == "gemma3" else sweep.build(family, "warploom")


@pytest.mark.wide
@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize(
    "family", ["deepseek_v32", "deepseek_v4", "gemma3", "gemma4_text", "gpt2", "llama", "llama4_text", "t5"]
)
def test_a_models_bundle_has_every_kernel_that_it_asks_for(family, saved, folder, monkeypatch):  # noqa: F811
    """Each call is routed as on a GPU and takes its kernels from the bundle. PyTorch then computes it."""
    model, asked, route = built(family), set(), dispatch.route
    assert command("precompile --arch b200 --jobs 1 --model", saved(model.config), "--bundle", folder) == 0
    bundle.active.cache_clear()

    def checking(problem, kind="forward", deterministic=False, signature=None):
        found = route(problem, kind, deterministic, signature)
        specs = [found.spec, found.beside, problem.needs_gradient and found.backward(problem, False).spec]
        asked.update(spec for spec in specs if spec and targets.compiled(spec))

    monkeypatch.setattr(cache, "get", None)
    monkeypatch.setattr(dispatch, "target_of", lambda _: targets.Target("sm100", 148, None, strict=True))
    monkeypatch.setattr(dispatch, "route", checking)
    monkeypatch.setattr("warploom.integrations.transformers.backend.announce", pytest.fail)
    with torch.autocast("cpu", torch.bfloat16):
        use(model, 130, 2)
    use(model.bfloat16(), 130, 2)
    use(model, 9, 16, compiles=family == "llama")
    assert {spec.kind for spec in asked} == {"forward", "backward"}


@pytest.mark.wide
def test_a_models_bundle_trains_and_generates_without_the_compiler(saved, tmp_path):
    sizes = SIZES | {
        "head_dim": 64,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_hidden_layers": 1,
    }
    path = saved("llama", **sizes)
    assert command("precompile --arch h100 --jobs 1 --model", path, "--bundle", tmp_path / "bundle") == 0
    program = f"""
import sys
sys.modules["cutlass"] = None
import torch, transformers, warploom
from tests.dropin.test_model_commands import use
config = transformers.AutoConfig.from_pretrained({str(path)!r})
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="warploom").bfloat16()
with warploom.emulate("sm90") as device:
    use(model, 9, 2)
print(sum(launch.mma_flops > 0 for launch in device.launches))
print(all(each.grad.isfinite().all() for each in model.parameters()))
"""
    unused = tmp_path / "unused"
    printed = run_python("-c", program, WARPLOOM_BUNDLE=tmp_path / "bundle", WARPLOOM_CACHE_DIR=unused)
    assert printed.split() == [str(4 * 3 + 3 * 2 * 3), "True"]  # 4 batches and 3 prompts
    assert not unused.exists()
