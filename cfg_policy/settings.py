"""Every setting, with its default and its help text. Recipes and the command line fill these in."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, TypeVar, get_args

from cfg_policy.errors import CfgPolicyError

Objective = Literal["flow", "diffusion"]
Kind = Literal["vector", "image", "depth", "label", "text"]
ActionKind = Literal["position", "delta", "velocity"]
RotationForm = Literal["radians", "degrees", "axis_angle", "quaternion_xyzw", "quaternion_wxyz"]
Guidance = float | dict[str, float]
Runtime = Literal["auto", "eager"]
Settings = TypeVar("Settings")

ROVER = "cfg_policy.envs:Rover-v0"
# Ranges of episode seeds, far apart: results are reported on seeds from 0.
SELECTION_SEED = 1_000_000
RECORDING_SEED = 2_000_000
ROLLOUT_SEED = 10_000_000
QUALITY, ADVANTAGE, RETURN = "quality", "advantage", "return"
ALL = "all"  # in guidance by input, the group of every input
# What policy files and runs of format version 1 were trained with, and do not state.
VERSION_1_POLICY = {"prefix": 0}


def check_range(low: float, high: float = math.inf, /, **values: float | None) -> None:
    """Refuse any of the named numbers that is NaN, infinite or outside [low, high]."""
    for name, value in values.items():
        if not isinstance(value, Real | None):
            raise CfgPolicyError(f"{name} must be a number, not {value!r}.")
        if value is not None and not (low <= value <= high and math.isfinite(value)):
            allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise CfgPolicyError(f"{name} must be {allowed}, not {value}.")


def check_choice(choices: Any, *values: object) -> None:
    """Refuse any value that is not one of a Literal's."""
    for value in values:
        if value not in get_args(choices):
            raise CfgPolicyError(f"'{value}' is not one of {get_args(choices)}.")


def check_action_kind(declared: ActionKind | Mapping[str, ActionKind] | None) -> None:
    if declared is not None:
        check_choice(ActionKind, *(declared.values() if isinstance(declared, Mapping) else [declared]))


@dataclass
class View:
    """How a set of demonstrations is read. The set itself is never changed."""

    action: list[str] | None = None
    """Keys that, side by side, are the actions. Default: the format's own."""
    rename: dict[str, str] = field(default_factory=dict)
    """New names of keys: {observation.images.top: front}."""
    episodes: int | list[int] | str | None = None
    """Episodes to use, by number, split or true label: [3, 5], 0-49,60, train or success. Default: all."""
    exclude: int | list[int] | str | None = None
    """Episodes to leave out, written in the same way."""
    trim_idle: bool = False
    """Cut each episode's idle start and end. Needs policy.action_kind."""
    stride: int = 1
    """Keep every n-th step, for a slower control rate. Needs policy.action_kind."""
    action_offset: int = 0
    """Pair each observation with the action this many steps later."""
    weight: float = 1.0
    """How often each of this set's steps is drawn, relative to those of other sets."""
    control_period: float | None = None
    """Seconds per recorded step, where the data does not state it or is wrong."""

    def __post_init__(self) -> None:
        check_range(1, stride=self.stride)
        check_range(1e-6, weight=self.weight, control_period=self.control_period)


def views_of(demos: list[str | dict[str, Any]], common: View) -> list[tuple[str, View]]:
    """Each entry's path and view. An entry is a path, or a mapping with `path` and a view's settings."""
    sets = []
    for entry in demos:
        own = dict(entry) if isinstance(entry, dict) else {"path": entry}
        known = ["path", *asdict(common)]
        if "path" not in own or own.keys() - set(known):
            raise CfgPolicyError(f"An entry of demos needs a path, and may have {known[1:]}, not {entry}.")
        path = str(own.pop("path"))
        sets.append((path, validated(View, asdict(common) | own, f"The settings of {path}")))
    return sets


def validated(kind: type[Settings], values: Any, what: str) -> Settings:
    import pydantic  # not needed for --help, which should be quick

    try:
        return pydantic.TypeAdapter(kind).validate_python(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise CfgPolicyError(f"{what}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from error


@dataclass
class PolicySettings:
    """What the policy senses, and the network that it uses."""

    inputs: list[str] | None = None
    """Keys of the demonstrations, or columns of one, as in 'state[:2]'. Default: the sensors."""
    goals: dict[str, str] = field(default_factory=dict)
    """More inputs, by name, each holding a key's value at the episode's end: {target: 'state[2:]'}."""
    kinds: dict[str, Kind] = field(default_factory=dict)
    """An input's kind, where the one inferred from its shape and type is wrong."""
    quality: str | None = None
    """A key or label, 'return' or 'advantage' that rates each step. The policy is guided to the good ones."""
    good_share: float = 0.5
    """The share of the steps that count as good, where `quality` has more than two values."""
    history: int = 2
    """Observations that the policy sees, the present one included."""
    horizon: int = 16
    """Actions in a plan."""
    prefix: int | None = None
    """The most committed actions that a plan learns to continue from. Default: 3/8 of the horizon."""
    action_kind: ActionKind | dict[str, ActionKind] | None = None
    """What the commands are, for all columns or by column: {'action[:6]': delta, gripper: position}."""
    relative: str | dict[str, str] | None = None
    """Learn actions relative to a key, paired by column name, or by a map: {'action[:2]': 'state[:2]'}."""
    absolute: list[str] = field(default_factory=list)
    """Action columns that `relative` leaves as they are: [gripper]."""
    rotations: dict[str, RotationForm] = field(default_factory=dict)
    """Columns that wrap round, of the actions or of inputs: {'action[3:7]': quaternion_xyzw}."""
    dropout: float = 0.1
    """Share of examples in which all inputs become null tokens."""
    input_dropout: dict[str, float] = field(default_factory=dict)
    """Share in which one input does. Default: half of `dropout`, where there are several inputs."""
    objective: Objective = "flow"
    """Predict the velocity (flow) or the noise (diffusion)."""
    backbone: str = "gated"
    """gated, mlp, unet, transformer, or a name given to register_backbone."""
    width: int = 0
    """Size of the tokens and the backbone's features, a multiple of 32. 0 means 160 for gated, else 256."""
    depth: int = 0
    """Blocks in the backbone. 0 means 10 for gated, else 4."""
    encoders: dict[str, str] = field(default_factory=dict)
    """Per input, a name given to register_encoder or, for a camera, a Hugging Face model id or folder."""
    finetune: bool = False
    """Train pretrained camera encoders too."""
    text_encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """Hugging Face id or folder of the frozen sentence encoder or CLIP model that reads text."""
    image_size: int = 96
    """Larger frames shrink until their longer side has this many pixels."""
    crop: float = 0.9
    """Share of each side of a frame that is kept: at random in training, centred in use."""
    input_noise: float = 0.0
    """Noise on vector inputs in training, in standard deviations of each column."""
    classifier: str | None = None
    """A label input for which to also train a classifier of noisy actions, for classifier guidance."""

    def __post_init__(self) -> None:
        usual_width, usual_depth = (160, 10) if self.backbone == "gated" else (256, 4)
        self.width, self.depth = self.width or usual_width, self.depth or usual_depth
        check_range(0.01, 0.99, good_share=self.good_share)
        check_range(1, 1024, history=self.history, horizon=self.horizon, depth=self.depth)
        check_range(0, self.horizon - 1, prefix=self.prefix)
        check_range(32, 8192, width=self.width)
        check_range(16, 4096, image_size=self.image_size)
        check_range(0.25, 1, crop=self.crop)
        check_range(0, input_noise=self.input_noise)
        rates = {f"input_dropout of {name}": rate for name, rate in self.input_dropout.items()}
        check_range(0, 0.95, dropout=self.dropout, **rates)
        check_choice(Objective, self.objective)
        check_choice(Kind, *self.kinds.values())
        check_action_kind(self.action_kind)
        check_choice(RotationForm, *self.rotations.values())
        if self.width % 32:
            raise CfgPolicyError(f"width must be a multiple of 32, not {self.width}.")


@dataclass
class ControlSettings:
    """How plans are sampled and followed. The policy file stores these as the controller's defaults."""

    guidance: Guidance | None = None
    """One scale for all inputs, or scales by input: {goal: 3}. Default: chosen by rollouts, else 1."""
    guidance_interval: tuple[float, float] = (0.0, 1.0)
    """Guide only while t, from noise (0) to data (1), is in this interval."""
    classifier_guidance: float | None = None
    """Hide the classifier's label from the network, and steer with its gradient at this scale."""
    absent: list[str] = field(default_factory=list)
    """Inputs that the robot does not have; their null tokens stand in."""
    steps: int = 8
    """Sampling steps per plan."""
    sampler: Literal["euler", "ddim", "ddpm"] | None = None
    """Default: euler for flow, ddim for diffusion."""
    replan_every: int | None = None
    """Ticks between plans. Default: half the horizon."""
    lead: int = 0
    """Take each planned action this many ticks early."""
    commit: int | None = None
    """Actions of the old plan that a new one keeps and continues, even with no delay."""
    trust: float = 0.5
    """How clearly a plan sees its committed actions: 1 is exactly, and 0 is as noisy as the rest."""
    continuity: bool = True
    """false switches to each new plan without telling it what is committed."""

    def __post_init__(self) -> None:
        check_range(1, 1000, steps=self.steps)
        check_range(1, replan_every=self.replan_every)
        for name in ("steps", "replan_every", "lead", "commit"):
            if not isinstance(getattr(self, name), Integral | None):
                raise CfgPolicyError(f"{name} must be a whole number, not {getattr(self, name)!r}.")
        check_range(0, lead=self.lead, commit=self.commit, classifier_guidance=self.classifier_guidance)
        check_range(0, 1, trust=self.trust)
        start, end = self.guidance_interval
        if not 0 <= start <= end <= 1:
            raise CfgPolicyError(f"guidance_interval must lie in order within [0, 1], not {[start, end]}.")
        for scale in self.guidance.values() if isinstance(self.guidance, dict) else [self.guidance]:
            check_range(-100, 100, guidance=scale)
        # NumPy's numbers become Python's, which JSON can hold.
        if isinstance(self.guidance, dict):
            self.guidance = {name: float(scale) for name, scale in self.guidance.items()}
        elif self.guidance is not None:
            self.guidance = float(self.guidance)

    @property
    def effective_guidance(self) -> Guidance:
        return 1.0 if self.guidance is None else self.guidance


@dataclass
class OptimizerSettings:
    """Muon for hidden weights and AdamW for the rest, with warm-up, cosine decay and an average."""

    learning_rate: float = 4e-3
    """The peak learning rate."""
    pretrained_rate: float = 3e-5
    """The peak learning rate of fine-tuned camera encoders."""
    weight_decay: float = 0.05
    """Decay of the hidden weights."""
    warmup: float = 0.03
    """Share of the steps over which the rate rises."""
    ema: float = 0.999
    """Decay of the weight average that becomes the policy. Early steps use less."""
    discount: float = 0.87
    """Weight in the loss of each action of a chunk, relative to the one before it."""
    draws: int | None = None
    """Noise draws that share one encoding of an example. Default: 4 with a camera, else 1."""

    def __post_init__(self) -> None:
        check_range(0, learning_rate=self.learning_rate, pretrained_rate=self.pretrained_rate)
        check_range(0, weight_decay=self.weight_decay)
        check_range(0, 1, warmup=self.warmup, ema=self.ema)
        check_range(0.1, 1, discount=self.discount)
        check_range(1, draws=self.draws)


@dataclass
class TrainerSettings:
    """Where and how Lightning runs."""

    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes CUDA where there is a device."""
    devices: int | None = None
    """Devices per node, which share each batch. Default: 1, or as many as torchrun or SLURM started."""
    precision: Literal["auto", "32-true", "bf16-mixed"] = "auto"
    """auto takes bf16 where the hardware has it."""
    log_every: int = 50
    """Steps between logged losses."""
    checkpoint_every: int = 500
    """Steps between checkpoints."""

    def __post_init__(self) -> None:
        check_range(1, devices=self.devices, log_every=self.log_every, checkpoint_every=self.checkpoint_every)


@dataclass
class EvaluationSettings:
    """The rollouts that end a run."""

    episodes: int = 100
    """Episodes to report on, with seeds from 0."""
    guidance: list[Guidance] | None = None
    """Values to choose from. Default: 1, 1.5, 2 and 3, unless control.guidance is set."""
    control: dict[str, list[Any]] | None = None
    """Other control settings to try, in turn: {lead: [1]}. Default: a shorter replan_every, and a lead."""
    selection_episodes: int = 50
    """Episodes per value, on seeds of their own."""
    parallel: int = 50
    """Environments at once."""
    workers: int | None = None
    """More processes that each run as many. Default: one per spare core, for an environment given by name."""
    max_steps: int | None = None
    """A cap on an episode's length. Default: the environment's own, else 1000."""
    videos: int = 2
    """Episodes to film, where the environment renders."""
    trace: str | None = None
    """Two columns of the observation, as in 'odometry[:2]', to draw as paths per guidance value."""
    extent: tuple[float, float, float, float] | None = None
    """Left, right, bottom and top of a rendered frame in those columns' units, to draw the paths on it."""

    def __post_init__(self) -> None:
        check_range(1, SELECTION_SEED, episodes=self.episodes, selection_episodes=self.selection_episodes)
        check_range(1, parallel=self.parallel, max_steps=self.max_steps)
        check_range(0, videos=self.videos, workers=self.workers)


@dataclass
class RecordSettings:
    """Demonstrations to record from a scripted demonstrator."""

    env: str = ROVER
    """A Gymnasium id, or a factory as module:function."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of the environment."""
    demonstrator: str | None = None
    """module:function that makes one episode's demonstrator. Default: the environment's own."""
    demonstrator_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of the demonstrator."""
    episodes: int | None = None
    """Episodes to record. A run records only if this is set and it has no other demonstrations."""
    seed: int = RECORDING_SEED
    """The first episode's seed."""
    max_steps: int | None = None
    """A cap on an episode's length. Default: the environment's own, else 1000."""

    def __post_init__(self) -> None:
        check_range(1, episodes=self.episodes, max_steps=self.max_steps)
        check_range(0, seed=self.seed)


@dataclass
class WandbSettings:
    """Where the run goes in Weights & Biases."""

    project: str | None = None
    """Default: $WANDB_PROJECT, else cfg-policy."""
    entity: str | None = None
    """Default: the account's own."""
    name: str | None = None
    """Default: the name of the run's folder."""
    group: str | None = None
    """Default: one for all runs that differ only in their seed."""
    tags: list[str] = field(default_factory=list)
    """Tags of the run."""
    mode: Literal["online", "offline", "disabled"] | None = None
    """Default: $WANDB_MODE, else online when logged in and offline when not."""


@dataclass
class ImproveSettings:
    """Rounds of rollouts, labelling and fine-tuning."""

    rounds: int = 4
    """The most rounds."""
    minutes: float = 45.0
    """No round starts that would end later than this."""
    episodes: int = 1000
    """Rollouts per round."""
    rollouts: list[str | dict[str, Any]] = field(default_factory=list)
    """Rollouts recorded elsewhere, with success labels or rewards. Entries are as in train's demos."""
    steps: int = 1500
    """Optimiser steps per round."""
    good_share: float = 0.3
    """The share of the steps, by advantage, that count as good."""
    learning_rate: float = 2e-3
    """Their peak learning rate."""
    guidance: list[float] = field(default_factory=lambda: [1.5, 3.0])
    """Scales on quality to choose from. With no environment, the first is taken."""
    selection_episodes: int = 300
    """Episodes per scale, and for the policy that a round has to beat."""
    seed: int | None = None
    """Default: the run's."""

    def __post_init__(self) -> None:
        check_range(1, rounds=self.rounds, steps=self.steps)
        check_range(1, 10_000, selection_episodes=self.selection_episodes)
        check_range(0, 100_000, episodes=self.episodes)
        check_range(0, minutes=self.minutes, learning_rate=self.learning_rate)
        check_range(0, 2**32 - 1, seed=self.seed)
        if not self.guidance:
            raise CfgPolicyError("guidance needs at least one scale.")


@dataclass
class ServerSettings:
    """Who may ask for plans."""

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs an API key."""
    port: int = 8000
    """0 takes a free one."""
    api_key: str | None = field(default=None, repr=False)
    """What clients must send. Default: $CFG_POLICY_API_KEY, which other users of the machine cannot see."""
    max_connections: int = 64
    """Clients at once."""
    max_message_bytes: int | None = None
    """Default: 16 MiB more than the policy's inputs take as float32."""

    def __post_init__(self) -> None:
        check_range(0, 65535, port=self.port)
        check_range(1, max_connections=self.max_connections, max_message_bytes=self.max_message_bytes)


@dataclass
class RunSettings:
    """Train a policy and, where there is an environment, choose its guidance and evaluate it."""

    demos: list[str | dict[str, Any]] = field(default_factory=list)
    """Paths of the demonstrations, or mappings of a path and its own `data` settings."""
    validation: float | None = None
    """Share of the episodes held out of training. Default: 0.1, or none where there is an environment."""
    download: str | None = None
    """URL of a zip of demonstrations, fetched when no path is given."""
    fill_missing_chunks: bool = False
    """Read a zarr chunk that has no file as its array's fill value, instead of refusing it."""
    env: str | None = None
    """A Gymnasium id, or a factory as module:function. null trains without rollouts."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of the environment."""
    env_map: dict[str, str] = field(default_factory=dict)
    """Where the environment's observation holds an input of another name: {img: pixels}."""
    out: str | None = None
    """The run's folder. Default: a new one under runs/."""
    init: str | None = None
    """A run or policy file to start from. Its policy and control settings become the defaults."""
    steps: int = 4000
    """Optimiser steps."""
    batch_size: int | None = None
    """Examples per step. Default: 128 with a camera, else 1024."""
    seed: int = 0
    """Seed of the initial weights, the batches and the noise."""
    data: View = field(default_factory=View)
    record: RecordSettings = field(default_factory=RecordSettings)
    policy: PolicySettings = field(default_factory=PolicySettings)
    optimizer: OptimizerSettings = field(default_factory=OptimizerSettings)
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    control: ControlSettings = field(default_factory=ControlSettings)
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)

    def __post_init__(self) -> None:
        check_range(1, steps=self.steps, batch_size=self.batch_size)
        check_range(0, 0.9, validation=self.validation)
        check_range(0, 2**32 - 1, seed=self.seed)

    @property
    def records(self) -> bool:
        return self.record.episodes is not None and not self.demos and not self.download
