"""The self-test that selects the fused kernels. On a CPU it runs in Triton's interpreter."""

import json
import sys

import pytest

from raytrainer import InputError
from raytrainer.models import kernel_selection
from raytrainer.models.kernel_selection import KernelChoice, SelfTestSpec, choose_kernels
from tests.models.support import GPU_OR_CPU, build_model

# Each fault is code that is injected into the self-test's process, and the expected reason.
FAULTS = {
    "wrong logits": (
        "FusedOps.compute_gate = lambda *a: ReferenceOps.compute_gate(*a) * 1.2",
        "are wrong in",
    ),
    "stale replay": ("captured_layer._copy_unless_aliased = lambda *a: None", "are wrong in"),
    "wrong gradient": (
        "backward = gate.FusedGate.backward\n"
        "gate.FusedGate.backward = staticmethod(lambda c, g: backward(c, g * 1.2))",
        "wrong in the gradient of",
    ),
    "no dropout": (
        "FusedOps.dropout = lambda self, v, d, a=None: a(v) if a else v * 1",
        "dropout has the wrong rate",
    ),
    "exception": ("FusedOps.attention = lambda *a: 1 / 0", r"status 1 (ZeroDivisionError"),
    "crash": ("FusedOps.attention = lambda *a: ctypes.string_at(0)", "exited with status -11"),
}
PRELUDE = """
import ctypes
from raytrainer.models import self_test
from raytrainer.ops.cuda import FusedOps, ReferenceOps, captured_layer, gate
"""


@pytest.fixture
def spec(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(kernel_selection, "_find_missing_requirement", lambda device: None)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 1, "hidden_dropout": 0.1}
    config = build_model(**sizes, architectures=["WavLMForSequenceClassification"]).config.to_dict()
    return SelfTestSpec(config, str(GPU_OR_CPU), "fp32", "conv", clip_seconds=((0.3, 0.1),))


def replace_self_test(monkeypatch, code):
    monkeypatch.setattr(kernel_selection, "_SELF_TEST_COMMAND", [sys.executable, "-c", code])


def stub_self_test_speedup(monkeypatch, speedup):
    result = json.dumps({"seconds": {"reference": speedup, "fused": 1}})
    replace_self_test(monkeypatch, f"print({result!r})")


def test_correct_kernels_pass_the_self_test(spec):
    choice = choose_kernels("auto", spec)
    assert "passed the self-test" in choice.reason
    assert choice.kernels == ("fused" if choice.speedup > 1 else "reference")


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_kernels_are_not_selected(spec, monkeypatch, fault):
    injection, expected_reason = FAULTS[fault]
    replace_self_test(monkeypatch, f"{PRELUDE}{injection}\nself_test.main()")
    choice = choose_kernels("auto", spec)
    assert choice.kernels == "reference" and expected_reason in choice.reason


def test_hung_self_test_times_out_with_heartbeats_and_is_not_cached(spec, monkeypatch):
    replace_self_test(monkeypatch, "import time; time.sleep(600)")
    monkeypatch.setattr(kernel_selection, "TIMEOUT_SECONDS", 2)
    heartbeats = []
    choice = choose_kernels("auto", spec, lambda: heartbeats.append(None))
    assert choice == KernelChoice("reference", "the fused kernels' self-test timed out after 2 s")
    assert heartbeats
    stub_self_test_speedup(monkeypatch, 3)
    assert choose_kernels("auto", spec).kernels == "fused"


def test_result_is_cached_by_architecture_precision_and_driver(spec, monkeypatch):
    stub_self_test_speedup(monkeypatch, 3)
    assert choose_kernels("auto", spec).kernels == "fused"
    stub_self_test_speedup(monkeypatch, 0.9)
    relabeled = spec._replace(config=spec.config | {"id2label": {0: "other"}})
    assert choose_kernels("auto", relabeled).speedup == 3
    wider = spec._replace(config=spec.config | {"hidden_size": 128})
    for uncached_spec in (wider, spec._replace(precision="fp16")):
        assert choose_kernels("auto", uncached_spec).kernels == "reference"
    monkeypatch.setattr(kernel_selection, "get_driver_version", lambda: "1.0")
    assert choose_kernels("auto", spec).kernels == "reference"


def test_fused_kernels_on_a_cpu_are_rejected_without_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(InputError, match=r"model\.kernels is fused, but .* need a CUDA GPU"):
        choose_kernels("fused", SelfTestSpec({}, "cpu", "fp32"))
