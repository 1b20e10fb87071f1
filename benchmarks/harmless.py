"""Edits that leave a script correct. `labkit check` should pass each one without --expect."""

from labkit.algorithms import DDPG, HER, PPO, SAC, TD3, TTUR, XQC
from labkit.source.patching import Edit, make_body_edit, patch_script
from labkit.source.scripts import read_script

STACK_FRAMES = Edit(
    "build_env(args, **extra)", "gym.wrappers.FrameStackObservation(build_env(args, **extra), 3)", "make_env"
)
REMOVE_ROLLOUT_NORMALIZATION = Edit(
    "            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-12)\n", ""
)
NORMALIZE_MINIBATCH = (
    "batch = batch._replace(advantage=(batch.advantage - batch.advantage.mean()) / (batch.advantage.std() + 1e-8))"
)
PLAIN_GRADIENT_STEP = """optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()"""

# Each value is the script's name, followed by the edits.
EDITS: dict[str, tuple] = {
    "half the critic loss": (SAC, Edit("return (value", "return 0.5 * (value", "critic_loss")),
    "half PPO's critic loss": (PPO, Edit("return (critic", "return 0.5 * (critic", "critic_loss")),
    "ten critics": (SAC, Edit("count: int = 2", "count: int = 10", "Critic")),
    "frame stacking": (TD3, STACK_FRAMES),
    "frame stacking in PPO": (PPO, STACK_FRAMES),
    "advantages normalised per minibatch, in update": (
        PPO,
        REMOVE_ROLLOUT_NORMALIZATION,
        Edit("clip_coef = math", f"{NORMALIZE_MINIBATCH}\n        clip_coef = math", "Agent.update"),
    ),
    "advantages normalised per minibatch, in the loss": (
        PPO,
        REMOVE_ROLLOUT_NORMALIZATION,
        Edit("ratio = (actor", f"{NORMALIZE_MINIBATCH}\n    ratio = (actor", "actor_loss"),
    ),
    "the mean over critics": (TD3, Edit(".mean(-1).sum()", ".mean()", "critic_loss")),
    "backward and zero_grad": (DDPG, make_body_edit(read_script(DDPG), "take_gradient_step", PLAIN_GRADIENT_STEP)),
    "clipped gradients": (
        TD3,
        Edit(
            "optimizer.step()", "nn.utils.clip_grad_norm_(parameters, 10)\n    optimizer.step()", "take_gradient_step"
        ),
    ),
    "AdamW": (XQC, Edit("Adam(self.critic", "AdamW(self.critic")),
    "a slower actor": (
        DDPG,
        Edit("actor.parameters(), args.learning_rate", "actor.parameters(), args.learning_rate / 3"),
    ),
    "Polyak averaging written out": (
        HER,
        Edit(".lerp_(parameter, tau)", ".copy_((1 - tau) * target_parameter + tau * parameter)"),
    ),
    "torch.distributions": (
        SAC,
        Edit(
            "-0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)",
            "torch.distributions.Normal(0, 1).log_prob(noise) - log_std",
        ),
    ),
    "a narrower range of log σ": (TTUR, Edit("clamp(-20, 2)", "clamp(-5, 2)")),
    "layer norm": (HER, Edit("nn.ReLU(inplace=True)", "nn.LayerNorm(size), nn.ReLU()")),
    "51 atoms": (XQC, Edit("ATOM_COUNT = 101", "ATOM_COUNT = 51")),
    "a new metric": (TTUR, Edit('"policy/entropy":', '"policy/spread": log_prob.detach().std(), "policy/entropy":')),
    "rewards scaled in the loop": (SAC, Edit("add(obs, action, reward,", "add(obs, action, 1.02 * reward,", "train")),
    "one seed, at the first reset": (
        DDPG,
        Edit("derive_seed(args.seed, step)", "args.seed if step == 1 else None", "train"),
    ),
    "logging more often": (PPO, Edit("run.is_due(1000)", "run.is_due(250)", "train")),
    "a renamed local": (XQC, Edit("episode_over", "done", "train", match_count=5)),
}


def build_harmless_variant(name: str) -> str:
    return patch_script(*EDITS[name])
