"""The norms and losses that model libraries write out by hand."""

import copy
import importlib
import pickle
import sys

import pytest
import torch
import transformers
from accelerating import assert_same, at_any_size, kernels, outcome, pair  # noqa: F401
from torch import nn
from transformers.loss import loss_utils

from tvm_reduce.torch import accelerate, left_alone

F32, BF16 = torch.float32, torch.bfloat16


def named(name):
    family, member = name.split(".")
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    return getattr(module, member)


def assert_near(ours, stock, *dtypes):
    """The stock code rounds to its narrowest dtype up to four times, and ours once."""
    step = max(4 * torch.finfo(each).eps for each in dtypes)
    assert_same(ours, stock, rtol=0, atol=step * float(stock.detach().abs().max()))


RMS_NORMS = [
    "llama.LlamaRMSNorm",
    "qwen3.Qwen3RMSNorm",
    "gemma.GemmaRMSNorm",
    "gemma4.Gemma4RMSNorm",
    "olmo2.Olmo2RMSNorm",
    "helium.HeliumRMSNorm",
    "llama4.Llama4TextRMSNorm",
    "t5.T5LayerNorm",
]


@pytest.mark.parametrize("name", RMS_NORMS)
@pytest.mark.parametrize("of_weight", [F32, BF16], ids=str)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_rms_norms_keep_their_values_dtypes_and_strides(name, of_weight, dtype):
    stock, ours = pair(named(name)(16, eps=0.25), of_weight)
    x = torch.randn(3, 4, 16).to(dtype).transpose(0, 1).requires_grad_()
    with kernels():
        y = ours(x)
    expected, upstream = stock(x), torch.randn_like(y)
    assert y.stride() == expected.stride()
    found, wanted = (
        (result, *torch.autograd.grad(result, [x, module.weight], upstream))
        for result, module in ((y, ours), (expected, stock))
    )
    for each in zip(found, wanted):
        assert_near(*each, dtype, of_weight)


@pytest.mark.parametrize("name", RMS_NORMS)
def test_odd_inputs_of_rms_norms_get_the_stock_result_or_error(name):
    stock, ours = pair(named(name)(16), F32)
    x = torch.randn(3, 16)
    for each in (x.double(), x.long(), x[:, :1], x[:, :5], x[:0], x[0, 0], None):
        assert_same(outcome(ours, each), outcome(stock, each), rtol=0, atol=0)


def test_rms_norms_without_a_weight():
    x = torch.randn(3, 16)
    for module in (
        named("nanochat.NanoChatRMSNorm")(eps=0.25),
        named("gemma4.Gemma4RMSNorm")(16, with_scale=False),
    ):
        stock, ours = pair(module, F32)
        with kernels():
            assert_same(ours(x), stock(x))


def test_a_half_input_may_be_overwritten_before_backward():
    x, results = torch.randn(3, 16).bfloat16().requires_grad_(), []
    with kernels():
        for module in pair(named("llama.LlamaRMSNorm")(16), BF16):
            residual = x.clone()
            residual += module(residual)
            results += torch.autograd.grad(residual[:, 0].sum(), x)
    assert_near(*results, BF16)


class FrozenWithEps(nn.Module):
    """The formula of torchvision's frozen batch norm, which takes eps from an attribute."""

    def __init__(self, channels):
        super().__init__()
        self.eps = 0.25
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(channels))

    def forward(self, images):
        spread = self.eps + self.running_var.reshape(1, -1, 1, 1)
        factor = torch.rsqrt(spread) * self.weight.reshape(1, -1, 1, 1)
        shift = self.bias.reshape(1, -1, 1, 1) - factor * self.running_mean.reshape(1, -1, 1, 1)
        return shift + factor * images


@pytest.mark.parametrize("kind", [FrozenWithEps, named("detr.DetrFrozenBatchNorm2d")])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_frozen_batch_norm(kind, layout, dtype):
    stock, ours = pair(kind(4), F32)
    x = torch.randn(2, 4, 3, 5).to(dtype, memory_format=layout)
    with kernels():
        assert_same(ours(x), stock(x), check_stride=True)
    for each in (x[0], x[:, :1], x[:, :3], x.clone().requires_grad_()):
        assert_same(outcome(ours, each), outcome(stock, each), rtol=0, atol=0)


@pytest.mark.parametrize("data_format", ["channels_first", "channels_last"])
def test_convnext_layer_norm(data_format):
    stock, ours = pair(named("convnext.ConvNextLayerNorm")(4, eps=0.25, data_format=data_format))
    x, upstream = torch.randn(2, 2, 4, 3, 4, dtype=torch.float64)
    results = []
    for module in (stock, ours):
        with kernels(run=module is ours):
            y = module(x.requires_grad_())
        results.append((y, y.stride(), torch.autograd.grad(y, [x, *module.parameters()], upstream)))
    assert_same(*results)


SOURCE = """
import torch

class RMSNorm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.tiny = torch.nn.Parameter(torch.rand(16)), 0.25

    def unit(self, wide):
        return torch.rsqrt(self.tiny + wide.square().mean(dim=-1, keepdim=True)) * wide

    def forward(self, x):
        y = self.unit(x.float())
        return y.type_as(x) * self.weight
"""


@pytest.fixture
def written(tmp_path, monkeypatch):
    """A norm from source text, in a file that pickle can import."""

    def load(source):
        (tmp_path / "own_norm.py").write_text(source)
        spec = importlib.util.spec_from_file_location("own_norm", tmp_path / "own_norm.py")
        monkeypatch.setitem(
            sys.modules, "own_norm", module := importlib.util.module_from_spec(spec)
        )
        spec.loader.exec_module(module)
        return module.RMSNorm()

    return load


def test_a_known_formula_is_swapped_however_it_is_spelled(written):
    (stock, ours), x = pair(written(SOURCE), F32), torch.randn(3, 16)
    with kernels():
        assert_same(ours(x), stock(x))
    type(stock).forward = lambda self, x: -x
    assert torch.equal(ours(x), -x) and torch.equal(pickle.loads(pickle.dumps(ours))(x), -x)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("dim=-1", "dim=0"),
        ("square()", "pow(4)"),
        (".mean(", ".sum("),
        ("self.tiny +", "self.tiny *"),
        ("* self.weight", "* self.weight * 2"),
        ("* self.weight", "* self.weight.detach()"),
        ("x.float()", "x.double()"),
        ("        return y", "        if self.training:\n            y = y * 2\n        return y"),
        ("        return y", "        self.last = y\n        return y"),
        ("        return y", "        unused = y.mul_(2)\n        return y"),
        ("        return y", "        unused = torch.rsqrt(y, out=y)\n        return y"),
        ("        return y", "        y *= 2\n        return y"),
        ("    def forward", "    @torch.no_grad()\n    def forward"),
        ("self, x)", "self, x, gate=None)"),
        ("* self.weight\n", "* self.weight\n\nRMSNorm.unit = lambda self, x: x\n"),
    ],
)
def test_a_lookalike_is_left_alone(written, old, new):
    assert old in SOURCE
    module = written(SOURCE.replace(old, new))
    kind = type(module)
    assert type(accelerate(module)) is kind and "not a known formula" in left_alone(module)[""]


def test_source_that_is_not_the_running_code_is_not_believed(written, tmp_path):
    module = written(SOURCE.replace("dim=-1", "dim=-2"))
    (tmp_path / "own_norm.py").write_text(SOURCE)
    assert list(left_alone(module)) == [""]


def test_a_norm_is_listed_whatever_its_name():
    class Scale(nn.Module):
        def forward(self, x):
            return x * x.var().rsqrt()

    gated = named("mamba2.Mamba2RMSNormGated")(4, 2)
    assert list(left_alone(nn.Sequential(Scale(), nn.ReLU(), gated))) == ["0", "2"]


def llama(dtype):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    stock = transformers.LlamaForCausalLM(config).to(dtype)
    return stock, accelerate(copy.deepcopy(stock))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ignore_index": 3},
        {"num_items_in_batch": 7},
        {"num_items_in_batch": torch.tensor(7), "shift_labels": torch.arange(12).view(2, 6)},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_causal_loss_reads_the_logits_in_place(dtype, options):
    stock, ours = llama(dtype)
    logits, labels = torch.randn(2, 6, 50).to(dtype).requires_grad_(), torch.randint(50, (2, 6))
    labels[0, 2] = options.get("ignore_index", -100)
    with kernels() as sites:
        losses = [
            each.loss_function(logits=logits, labels=labels, vocab_size=50, **options)
            for each in (ours, stock)
        ]
    assert [site.x.data_ptr() for site in sites] == [logits.data_ptr()]
    assert_same(*((each, torch.autograd.grad(each, logits)) for each in losses))


def test_odd_labels_get_the_stock_result_or_error():
    models, logits, labels = llama(BF16), torch.randn(2, 6, 50).bfloat16(), torch.ones(2, 6).long()
    for each in (labels * 50, labels * -100, labels[:1], labels.int(), labels.float(), None):
        found = (outcome(model.loss_function, logits, each, 50) for model in models)
        assert_same(*found, equal_nan=True)


def test_other_losses_are_left_alone(monkeypatch):
    stock, ours = llama(F32)
    stock.loss_function = own = lambda logits, **_: logits.sum()
    assert accelerate(stock).loss_function is own and list(left_alone(stock)) == ["loss_function"]
    monkeypatch.setattr(loss_utils, "fixed_cross_entropy", lambda logits, *_: type(logits))
    assert ours.loss_function(torch.randn(2, 6, 50), torch.ones(2, 6).long(), 50) is torch.Tensor


def test_a_language_model_trains_pickles_saves_and_compiles(tmp_path):
    (stock, ours), tokens = llama(F32), torch.randint(50, (2, 6))
    assert left_alone(ours) == {} and repr(ours) == repr(stock)
    assert isinstance(ours.model.norm, type(stock.model.norm))
    assert list(ours.state_dict()) == list(stock.state_dict())

    def step(model):
        loss = model(tokens, labels=tokens).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    for model in (ours, accelerate(ours), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        with kernels() as sites:
            model(tokens, labels=tokens)
        assert len(sites) == 4  # Three norms and the loss.
        assert_same(step(model), step(stock))
    ours.save_pretrained(tmp_path)
    with kernels(run=False):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert_same(step(loaded), step(stock))
        assert_same(step(torch.compile(ours, backend="eager", fullgraph=True)), step(stock))


def test_no_model_library_is_imported(python):
    code = """
        import sys, torch
        from tvm_reduce.torch import accelerate, left_alone
        class Norm(torch.nn.Module): ...
        listed = list(left_alone(accelerate(Norm())))
        print(listed, {"transformers", "torchvision"} & {*sys.modules})
    """
    assert python(code) == "[''] set()"
