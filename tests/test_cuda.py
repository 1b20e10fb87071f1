"""Training on a GPU: the compiled update is replayed as a CUDA graph, equals eager execution, and follows edits."""

import pytest
import torch
from compile_helpers import (
    ACTOR_LOSS,
    SCHEDULER,
    add_attribute,
    add_to_loop,
    add_to_update,
    assert_compiled_equals_eager,
    load_edited_script,
    load_for_comparison,
)
from harness import assert_identical, train_agent

from labkit.algorithms import DDPG, PPO, SAC, SCRIPTS, TD3, XQC
from labkit.source.patching import Edit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

CUDA_ARGS = {"device": "cuda", "cudagraphs": True, "total_timesteps": 48, "batch_size": 8, "anneal_steps": 8}
EDITS = {
    "kept_tensor": [
        add_attribute("self.losses = []"),
        Edit(
            "run.record_metrics(update(buffer.sample(args.batch_size)))",
            "agent.losses.append(update(buffer.sample(args.batch_size))['losses/critic'])",
        ),
    ],
    "rebound_tensor": [
        add_attribute("self.average = torch.zeros((), device='cuda')"),
        add_to_update("self.average = 0.9 * self.average + metrics['losses/critic']"),
    ],
    "counter": [add_attribute("self.count = 0"), add_to_update("self.count += 2")],
    "counter_in_loss": [
        add_attribute("self.count = 0"),
        add_to_update("self.count += 1"),
        Edit(ACTOR_LOSS, f"{ACTOR_LOSS} * (20 - self.count)"),
    ],
    "float_schedule": [
        add_attribute("self.factor = 1.0"),
        add_to_loop("agent.factor = 1 - step / 20"),
        Edit(ACTOR_LOSS, f"{ACTOR_LOSS} * self.factor"),
    ],
    "scheduler": [
        SCHEDULER,
        add_to_loop("if step > args.learning_starts: agent.scheduler.step()"),
    ],
    "cpu_random_number": [Edit(ACTOR_LOSS, f"{ACTOR_LOSS} * torch.randn(())")],
}


@pytest.fixture
def replays(monkeypatch):
    """The CUDA graph of each replay."""
    graphs = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(graph) or replay(graph))
    return graphs


def compare_on_cuda(script, capsys, **overrides):
    agents = assert_compiled_equals_eager(script, **CUDA_ARGS | overrides)
    assert "uncompiled" not in (output := capsys.readouterr().out), output
    return agents


@pytest.mark.parametrize("name", SCRIPTS)
def test_replayed_update_equals_eager(name, replays, capsys):
    compare_on_cuda(load_for_comparison(name), capsys, policy_frequency=2 if name == TD3 else 1)
    assert len(set(replays)) >= 2  # acting and the update


@pytest.mark.parametrize("name", [SAC, PPO])
def test_compiled_update_without_graphs_equals_eager(name, replays, capsys):
    compare_on_cuda(load_for_comparison(name), capsys, cudagraphs=False)
    assert replays == []


@pytest.mark.parametrize("edit", EDITS)
def test_edit_takes_effect(edit, replays, capsys):
    eager, compiled = compare_on_cuda(load_edited_script(DDPG, *EDITS[edit]), capsys)
    for name in ("losses", "average", "count"):
        torch.testing.assert_close(getattr(compiled, name, 0), getattr(eager, name, 0), atol=1e-4, rtol=1e-2)
    if edit in ("kept_tensor", "rebound_tensor", "counter"):
        assert len(set(replays)) >= 2  # these edits do not rule out a CUDA graph for the update


@pytest.mark.parametrize("name", [SAC, XQC])
def test_compiled_resume_is_exact(name):
    script = load_edited_script(name, ("after=5_000" if name == XQC else "after=10_000", "after=4"))
    expected = train_agent(script, **CUDA_ARGS, compile=None, num_envs=1, run_dir="uninterrupted")
    train_agent(script, **CUDA_ARGS | {"total_timesteps": 29}, compile=None, num_envs=1)
    resumed = script.train(script.Args(resume="run", total_timesteps=48))
    assert_identical(resumed.state_dict(), expected.state_dict())


def test_annealed_learning_rate_reaches_the_replayed_update(capsys):
    script = load_edited_script(PPO, ("(1 - progress if args.anneal_lr else 1)", "(1 if progress < 0.5 else 0)"))
    compare_on_cuda(script, capsys)
