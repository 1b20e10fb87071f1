"""The training runs behind docs/results.md. Their seeds are fixed before they are run."""

from typing import NamedTuple

CHEETAH = "HalfCheetah-v4"
HOPPER = "Hopper-v4"
WALKER = "Walker2d-v4"
ANT = "Ant-v4"
HUMANOID = "Humanoid-v4"
CARTPOLE = "CartPole-v1"

# The script of each algorithm, by the algorithm's name in the tables.
SCRIPTS = {
    "DQN": "dqn_discrete",
    "DDPG": "ddpg_continuous",
    "TD3": "td3_continuous",
    "SAC": "sac_continuous",
    "XQC": "xqc_continuous",
    "SAC-TTUR": "sac_elegant_ttur",
    "PPO": "ppo_clip",
    "HER": "ddpg_her",
}

# Mean evaluation returns by algorithm and step. XQC's are from its authors' results/xqc.csv. The others are
# computed from the curves published with Tianshou v0.5.0 (v3 envs, 10 seeds).
REFERENCE_RETURNS = {
    ("SAC", 100_000): {CHEETAH: 6515, HOPPER: 2613, WALKER: 1305},
    ("TD3", 100_000): {CHEETAH: 5336, HOPPER: 597, WALKER: 483},
    ("DDPG", 100_000): {CHEETAH: 6308, HOPPER: 904, WALKER: 113},
    ("SAC", 1_000_000): {CHEETAH: 12122},
    ("PPO", 1_000_000): {CHEETAH: 5650, HOPPER: 2483, WALKER: 3410, ANT: 3141},
    ("XQC", 100_000): {CHEETAH: 8597, HOPPER: 2828, WALKER: 3612, ANT: 3018, HUMANOID: 3265},
    ("XQC", 300_000): {CHEETAH: 10622, HOPPER: 3580, WALKER: 5668, ANT: 4892, HUMANOID: 9088},
    ("XQC", 1_000_000): {HUMANOID: 11461},
}


class Experiment(NamedTuple):
    """One row of a table of returns."""

    table: str
    algorithm: str
    env_id: str
    step_count: int
    variant_flags: str = ""  # flags that change the algorithm; shown in the row's label
    unlabelled_flags: str = ""
    seeds: tuple[int, ...] = (1, 2, 3)
    world_size: int = 1

    @property
    def flags(self) -> list[str]:
        preset = "--preset quick" if self.table == "quick" else ""
        optional_flags = f"{preset} {self.variant_flags} {self.unlabelled_flags}".split()
        return ["--env-id", self.env_id, "--total-timesteps", str(self.step_count), *optional_flags]

    @property
    def label(self) -> str:
        return f"{self.algorithm} {self.variant_flags}".strip()

    @property
    def metric(self) -> str:
        """The column of the curve's CSV file that is reported."""
        return "success_rate" if self.algorithm == "HER" else "return"

    @property
    def reference_source(self) -> str:
        return "Paper" if self.algorithm == "XQC" else "Tianshou"

    def get_reference_return(self, step: int) -> int | None:
        """Return the published mean for the unmodified algorithm at `step`, if there is one."""
        if self.variant_flags:
            return None
        return REFERENCE_RETURNS.get((self.algorithm, step), {}).get(self.env_id)


ABLATION_FLAGS = "--gamma 0.99 --averaged-updates 1"  # without our additions to XQC
REACH_EVALUATION = "--eval-every 1000"
PUSH_EVALUATION = "--eval-every 20000 --eval-episodes 100"

# By name, which is also that of the file in benchmarks/curves.
EXPERIMENTS = {
    "main": Experiment("defaults", "SAC", CHEETAH, 1_000_000),
    "sac": Experiment("defaults", "SAC", CHEETAH, 100_000),
    "td3": Experiment("defaults", "TD3", CHEETAH, 100_000),
    "ddpg": Experiment("defaults", "DDPG", CHEETAH, 100_000),
    "ttur": Experiment("defaults", "SAC-TTUR", CHEETAH, 100_000),
    "quick-sac-cheetah": Experiment("quick", "SAC", CHEETAH, 100_000),
    "quick-td3-cheetah": Experiment("quick", "TD3", CHEETAH, 100_000),
    "quick-ddpg-cheetah": Experiment("quick", "DDPG", CHEETAH, 100_000),
    "quick-ttur-cheetah": Experiment("quick", "SAC-TTUR", CHEETAH, 100_000),
    "quick-ttur-plain": Experiment("quick", "SAC-TTUR", CHEETAH, 100_000, "--no-ttur"),
    "quick-ttur-per": Experiment("quick", "SAC-TTUR", CHEETAH, 100_000, "--per"),
    "quick-sac-hopper": Experiment("quick", "SAC", HOPPER, 100_000),
    "quick-td3-hopper": Experiment("quick", "TD3", HOPPER, 100_000),
    "quick-ddpg-hopper": Experiment("quick", "DDPG", HOPPER, 100_000),
    "quick-ttur-hopper": Experiment("quick", "SAC-TTUR", HOPPER, 100_000),
    "quick-sac-walker": Experiment("quick", "SAC", WALKER, 100_000),
    "quick-td3-walker": Experiment("quick", "TD3", WALKER, 100_000),
    "quick-ddpg-walker": Experiment("quick", "DDPG", WALKER, 100_000),
    "quick-ttur-walker": Experiment("quick", "SAC-TTUR", WALKER, 100_000),
    "xqc-cheetah": Experiment("xqc", "XQC", CHEETAH, 100_000),
    "xqc-cheetah-300k": Experiment("xqc", "XQC", CHEETAH, 300_000),
    "xqc-hopper": Experiment("xqc", "XQC", HOPPER, 100_000),
    "xqc-hopper-300k": Experiment("xqc", "XQC", HOPPER, 300_000),
    "xqc-walker": Experiment("xqc", "XQC", WALKER, 100_000),
    "xqc-walker-300k": Experiment("xqc", "XQC", WALKER, 300_000),
    "xqc-ant": Experiment("xqc", "XQC", ANT, 100_000),
    "xqc-ant-300k": Experiment("xqc", "XQC", ANT, 300_000),
    "xqc-humanoid": Experiment("xqc", "XQC", HUMANOID, 100_000),
    "xqc-humanoid-300k": Experiment("xqc", "XQC", HUMANOID, 300_000),
    "xqc-humanoid-1m": Experiment("xqc", "XQC", HUMANOID, 1_000_000, "", "--eval-every 50000", seeds=(1,)),
    "xqc-unmodified": Experiment("ablation", "XQC", WALKER, 100_000, "", ABLATION_FLAGS),
    "xqc-no-categorical": Experiment("ablation", "XQC", WALKER, 100_000, "--no-categorical", ABLATION_FLAGS),
    "xqc-no-scale-rewards": Experiment("ablation", "XQC", WALKER, 100_000, "--no-scale-rewards", ABLATION_FLAGS),
    "xqc-no-batch-norm": Experiment("ablation", "XQC", WALKER, 100_000, "--no-batch-norm", ABLATION_FLAGS),
    "xqc-no-unit-weights": Experiment("ablation", "XQC", WALKER, 100_000, "--no-unit-weights", ABLATION_FLAGS),
    "ppo-cheetah": Experiment("ppo", "PPO", CHEETAH, 1_000_000),
    "ppo-hopper": Experiment("ppo", "PPO", HOPPER, 1_000_000),
    "ppo-walker": Experiment("ppo", "PPO", WALKER, 1_000_000),
    "ppo-ant": Experiment("ppo", "PPO", ANT, 1_000_000),
    "cartpole": Experiment("ppo", "PPO", "CartPole-v1", 100_000, "", "--eval-every 10000"),
    "lander": Experiment("ppo", "PPO", "LunarLander-v3", 1_000_000),
    "dqn-cartpole": Experiment("dqn", "DQN", CARTPOLE, 100_000, "", "--compile"),
    "dqn-lander": Experiment("dqn", "DQN", "LunarLander-v3", 300_000, "", "--compile --eval-every 20000"),
    "reach": Experiment("her", "HER", "FetchReach-v4", 10_000, "", REACH_EVALUATION),
    "reach-none": Experiment("her", "HER", "FetchReach-v4", 10_000, "--strategy none", REACH_EVALUATION),
    "push": Experiment("her", "HER", "FetchPush-v4", 500_000, "", PUSH_EVALUATION, seeds=(1,), world_size=2),
}
